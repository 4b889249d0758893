# Builds the kernels for each instruction set that the toolchain can compile and assemble.
# It sets `isa_libraries`, to be linked in that order, and `warnings`.

option(VBP_EMULATE "On x86, also build the other instruction sets over SIMDe, to test them"
  $ENV{VBP_EMULATE})
option(VBP_STRICT "Fail on a warning, or on an instruction set that cannot be built"
  $ENV{VBP_STRICT})

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

set(csrc ${CMAKE_CURRENT_LIST_DIR})
set(warnings -Wall -Wextra $<$<BOOL:${VBP_STRICT}>:-Werror>)

file(GLOB formats CONFIGURE_DEPENDS ${csrc}/formats/*.h)
list(TRANSFORM formats PREPEND --include=)

add_library(isa OBJECT ${csrc}/runtime/isa.cpp)
target_include_directories(isa PUBLIC ${csrc})
target_compile_options(isa PRIVATE ${warnings})
set(isa_libraries isa)

# Stops or warns, with the cause that the compiler's `output` gives.
function(leave_out name output required)
  string(REGEX MATCH "[Ee]rror: [^\n]*" cause "${output}")
  set(fault "${CMAKE_CXX_COMPILER} cannot build the ${name} kernels (${cause}).")
  set(remedy "Use GCC 11 with binutils 2.36, or Clang 14, or newer; CXX names the compiler.")
  if(required OR VBP_STRICT)
    message(FATAL_ERROR "${fault} ${remedy}")
  endif()
  message(WARNING "${fault} They are left out. ${remedy}")
  set_property(GLOBAL APPEND_STRING PROPERTY left_out "\"${name}\",")
endfunction()

# Compiles kernels.cpp for one instruction set, with the flags that follow its name. A set that the
# toolchain cannot build is left out, unless it is REQUIRED. Add sets from the plainest up: the
# linker keeps the first copy of an inline function that they share. One that EXTENDS another takes
# most of its kernels from that.
function(add_isa name)
  cmake_parse_arguments(PARSE_ARGV 1 isa REQUIRED EXTENDS "")
  string(REPLACE emulated_ "" header ${name})
  string(REPLACE _ - public_name ${name})
  set(flags -DVBP_ISA=${name} ${isa_UNPARSED_ARGUMENTS})
  if(isa_EXTENDS)
    list(APPEND flags -DVBP_BASE_ISA=${isa_EXTENDS})
  endif()

  # A compiler may accept a flag whose instructions its assembler lacks, so real code is tried.
  try_compile(builds_${name} ${CMAKE_CURRENT_BINARY_DIR} ${csrc}/isa/probe.cpp
    CMAKE_FLAGS "-DINCLUDE_DIRECTORIES=${csrc};${SIMDE_INCLUDE_DIR}"
    COMPILE_DEFINITIONS ${flags} -include isa/${header}.h OUTPUT_VARIABLE output)
  if(NOT builds_${name})
    leave_out(${public_name} "${output}" ${isa_REQUIRED})
    return()
  endif()

  add_library(kernels_${name} OBJECT ${csrc}/kernels.cpp)
  target_include_directories(kernels_${name} PRIVATE ${csrc})
  target_include_directories(kernels_${name} SYSTEM PRIVATE ${SIMDE_INCLUDE_DIR})
  target_compile_definitions(kernels_${name} PRIVATE VBP_ISA_HEADER="isa/${header}.h")
  # Only explicit multiply-adds are fused, so that a sum rounds alike in every tile shape.
  target_compile_options(kernels_${name} PRIVATE ${warnings} -ffp-contract=off -fno-math-errno
    ${flags} ${formats})
  set(isa_libraries ${isa_libraries} kernels_${name} PARENT_SCOPE)
endfunction()

# Compiles the kernel for AMX's tiles, over their instructions or over a model of those.
function(add_tiles name)
  set(flags -DVBP_TILE_KERNEL=multiply_on_${name} -include isa/${name}.h)
  try_compile(builds_${name} ${CMAKE_CURRENT_BINARY_DIR} ${csrc}/isa/probe_tiles.cpp
    CMAKE_FLAGS "-DINCLUDE_DIRECTORIES=${csrc}" COMPILE_DEFINITIONS ${flags} OUTPUT_VARIABLE output)
  if(NOT builds_${name})
    leave_out(${name} "${output}" OFF)
    return()
  endif()
  add_library(${name} OBJECT ${csrc}/tiles.cpp)
  target_include_directories(${name} PRIVATE ${csrc})
  target_compile_options(${name} PRIVATE ${warnings} ${flags})
  set(isa_libraries ${isa_libraries} ${name} PARENT_SCOPE)
endfunction()

# Sets SIMDE_INCLUDE_DIR, or stops if SIMDe's headers are missing or too old.
function(find_simde)
  set(minimum 0.7.4)  # the first with dpbusd, and with NEON's fma and shll_n
  string(CONCAT remedy "Install it, or name a folder that holds its simde/ in CMAKE_INCLUDE_PATH, "
    "or set VBP_EMULATE=OFF.")
  find_path(SIMDE_INCLUDE_DIR simde/simde-common.h)
  if(NOT SIMDE_INCLUDE_DIR)
    message(FATAL_ERROR "VBP_EMULATE needs SIMDe ${minimum} or newer, and none was found. ${remedy}")
  endif()
  file(STRINGS ${SIMDE_INCLUDE_DIR}/simde/simde-common.h parts
    REGEX "^#define SIMDE_VERSION_(MAJOR|MINOR|MICRO) ")
  list(TRANSFORM parts REPLACE "[^0-9]" "")
  list(JOIN parts . version)
  if(version VERSION_LESS minimum)
    message(FATAL_ERROR "VBP_EMULATE needs SIMDe ${minimum} or newer, and ${SIMDE_INCLUDE_DIR} has "
      "${version}. ${remedy}")
  endif()
endfunction()

add_isa(portable REQUIRED)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_isa(neon -march=armv8.2-a+dotprod)
  add_isa(neon_i8mm EXTENDS neon -march=armv8.2-a+dotprod+i8mm)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  if(VBP_EMULATE)
    find_simde()
    set(emulated REQUIRED -DVBP_EMULATED -Wno-psabi -O1)
    if(CMAKE_CXX_COMPILER_ID STREQUAL Clang)
      list(APPEND emulated -Wno-pass-failed)  # SIMDe asks it to vectorize loops that it cannot
    endif()
    add_isa(emulated_neon ${emulated})
    add_isa(emulated_avx_vnni ${emulated} ${avx2})
    add_isa(emulated_avx512_vnni ${emulated} ${avx2})
    add_isa(emulated_avx512_bf16 EXTENDS emulated_avx512_vnni ${emulated} ${avx2})
    add_tiles(modelled_amx)
  endif()
  add_isa(avx2 ${avx2})
  add_isa(avx_vnni ${avx2} -mavxvnni)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    list(APPEND avx512 -Wno-maybe-uninitialized -Wno-uninitialized)  # in GCC 12's own header
  endif()
  add_isa(avx512_vnni ${avx512})
  add_isa(avx512_bf16 EXTENDS avx512_vnni ${avx512} -mavx512bf16)
  add_tiles(amx)
endif()

get_property(left_out GLOBAL PROPERTY left_out)
target_compile_definitions(isa PRIVATE VBP_LEFT_OUT=${left_out})
