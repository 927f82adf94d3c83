cmake_minimum_required(VERSION 3.24)
project(probestore LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(csrc)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

# A file's name says how it is built: NAME.target.cpp once for each CPU target, bindings.cpp and python/ with
# pybind11, NAME.cu with CUDA, and any other source once.
file(GLOB target_sources CONFIGURE_DEPENDS csrc/*/*.target.cpp)
file(GLOB python_sources CONFIGURE_DEPENDS csrc/*/bindings.cpp csrc/python/*.cpp)
file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/*/*.cu)
file(GLOB host_sources CONFIGURE_DEPENDS csrc/*/*.cpp)
list(REMOVE_ITEM host_sources ${target_sources} ${python_sources})

add_library(kernels STATIC ${host_sources})

function(add_cpu_target name)
  add_library(kernels_${name} OBJECT ${target_sources})
  target_compile_definitions(kernels_${name} PRIVATE PS_TARGET=${name})
  target_compile_options(kernels_${name} PRIVATE ${ARGN})
  target_sources(kernels PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

# csrc/common/dispatch.cpp checks the CPU for each feature named here.
add_cpu_target(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -msse4.2 -mpopcnt -mavx2 -mfma -mf16c)
  add_cpu_target(avx2 ${avx2_flags})
  add_cpu_target(avx512 ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_cpu_target(neon -DPS_USE_NEON)
endif()

# With OpenMP the kernels run on the threads that torch already has.
find_package(OpenMP COMPONENTS CXX)
if(OpenMP_FOUND)
  target_link_libraries(kernels PUBLIC OpenMP::OpenMP_CXX)
endif()

option(PROBESTORE_CUDA "Build the CUDA kernels if a toolkit, version 12 or later, is found" ON)
if(PROBESTORE_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(PROBESTORE_CUDA AND CMAKE_CUDA_COMPILER)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_banner)
endif()
if(nvcc_banner MATCHES "release ([0-9.]+)" AND CMAKE_MATCH_1 VERSION_GREATER_EQUAL 12)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 80-real 86-real 90)  # 90 also keeps PTX, for newer cards.
  endif()
  enable_language(CUDA)
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  # The static runtime looks for a driver only when it is called, so the module imports where there is none.
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  add_library(kernels_cuda STATIC ${cuda_sources})
  target_compile_definitions(kernels_cuda PUBLIC PS_CUDA)
  target_link_libraries(kernels PUBLIC kernels_cuda)
endif()

option(PROBESTORE_SELF_TEST "Build tests/kernels/native, which needs no Python, in place of the module" OFF)
if(PROBESTORE_SELF_TEST)
  add_subdirectory(tests/kernels/native)
else()
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(_core NO_EXTRAS ${python_sources})
  target_compile_options(_core PRIVATE -O1)  # It is only glue, and compiles sooner.
  target_link_libraries(_core PRIVATE kernels)
  install(TARGETS _core DESTINATION probestore)
endif()
