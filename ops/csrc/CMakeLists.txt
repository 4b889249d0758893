cmake_minimum_required(VERSION 3.21)
project(vllm_backend_ops LANGUAGES CXX)

option(VBP_EMULATE "On x86, also build the other instruction sets over SIMDe, to test them"
  $ENV{VBP_EMULATE})

option(VBP_SANITIZE "Build with AddressSanitizer and UBSan" $ENV{VBP_SANITIZE})
if(VBP_SANITIZE)
  add_compile_options(-O1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE
  python/module.cpp python/graph.cpp python/tensor.cpp python/rows.cpp python/linear.cpp python/attention.cpp
  python/experts.cpp python/recurrent.cpp python/sampling.cpp isa.cpp launch.cpp)
target_include_directories(_native PRIVATE .)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})

# Compiles kernels.cpp for one instruction set. Add sets from the plainest up: the linker keeps
# the first copy of an inline function that they share.
function(add_isa name)
  string(REPLACE emulated_ "" header ${name})
  add_library(kernels_${name} OBJECT kernels.cpp)
  target_include_directories(kernels_${name} PRIVATE .)
  target_compile_definitions(kernels_${name} PRIVATE VBP_ISA=${name} VBP_ISA_HEADER="isa/${header}.h")
  # Only explicit multiply-adds are fused, so that a sum rounds alike in every tile shape.
  target_compile_options(kernels_${name} PRIVATE -Wall -Wextra -ffp-contract=off -fno-math-errno
    ${ARGN})
  target_link_libraries(_native PRIVATE kernels_${name})
endfunction()

add_isa(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_isa(neon -march=armv8.2-a+dotprod)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  if(VBP_EMULATE)
    target_compile_definitions(_native PRIVATE VBP_EMULATE)
    set(emulated -DVBP_EMULATED -Wno-psabi -O1)
    add_isa(emulated_neon ${emulated})
    add_isa(emulated_avx_vnni ${emulated} ${avx2})
    add_isa(emulated_avx512_vnni ${emulated} ${avx2})
  endif()
  add_isa(avx2 ${avx2})
  add_isa(avx_vnni ${avx2} -mavxvnni)
  add_isa(avx512_vnni ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni
    -Wno-maybe-uninitialized)  # which GCC 12 finds in its own header
endif()

install(TARGETS _native LIBRARY DESTINATION vllm_backend_ops)
