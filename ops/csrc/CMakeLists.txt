cmake_minimum_required(VERSION 3.21)
project(vllm_backend_ops LANGUAGES CXX)

option(VBP_EMULATE_NEON "Also build the NEON path over SIMDe, to test it on other machines"
  $ENV{VBP_EMULATE_NEON})

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE
  python/module.cpp python/tensor.cpp python/rows.cpp python/linear.cpp python/attention.cpp
  python/experts.cpp python/sampling.cpp isa.cpp launch.cpp)
target_include_directories(_native PRIVATE .)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})

# Compiles kernels.cpp for one instruction set. Add sets from the plainest up: the linker keeps
# the first copy of an inline function that they share.
function(add_isa name)
  add_library(kernels_${name} OBJECT kernels.cpp)
  target_include_directories(kernels_${name} PRIVATE .)
  target_compile_definitions(kernels_${name} PRIVATE VBP_ISA=${name} VBP_ISA_HEADER="isa/${name}.h")
  # Only explicit multiply-adds are fused, so that a sum rounds alike in every tile shape.
  target_compile_options(kernels_${name} PRIVATE -Wall -Wextra -ffp-contract=off ${ARGN})
  target_link_libraries(_native PRIVATE kernels_${name})
  string(TOUPPER ${name} upper)
  target_compile_definitions(_native PRIVATE VBP_HAS_${upper})
endfunction()

add_isa(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_isa(neon -march=armv8.2-a+dotprod)
elseif(VBP_EMULATE_NEON)
  add_isa(neon)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_isa(avx2 -mavx2 -mfma -mf16c)
endif()

install(TARGETS _native LIBRARY DESTINATION vllm_backend_ops)
