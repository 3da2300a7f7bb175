cmake_minimum_required(VERSION 3.18)
project(triton_npu LANGUAGES CXX)

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 9)
  message(FATAL_ERROR "The kernels need GCC 9 or later. Set CXX to such a compiler.")
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)
include(CheckCXXCompilerFlag)

# A wheel holds the package at its root. By hand, it goes beside the backend, where Triton's Python finds it.
if(SKBUILD)
  set(package_dir npu_runtime)
else()
  set(package_dir backends/npu/npu_runtime)
  install(FILES backend/model.py DESTINATION backends/npu)
  install(DIRECTORY npu_runtime/ DESTINATION ${package_dir} PATTERN __pycache__ EXCLUDE PATTERN csrc EXCLUDE)
endif()

option(NPU_KERNEL_HOST "Also build the programs that run kernels under qemu and sanitizers" OFF)

set(kernel_dir ${PROJECT_SOURCE_DIR}/npu_runtime/platforms/cpu/csrc)
set(kernel_sources
  attention.cpp library.cpp linear.cpp mixture.cpp product.cpp recurrence.cpp rowwise.cpp sampling.cpp
  speculation.cpp thread_pool.cpp write_kv.cpp)
list(TRANSFORM kernel_sources PREPEND ${kernel_dir}/)

# One library per instruction set, so that the linker cannot mix their inline functions.
function(add_kernels isa header)
  add_library(kernels_${isa} SHARED ${kernel_sources})
  target_compile_definitions(kernels_${isa} PRIVATE NPU_ISA_HEADER="isa/${header}.h")
  # With contraction on, the compiler could round a loop's body and its tail differently.
  target_compile_options(kernels_${isa} PRIVATE -Wall -Wextra -ffp-contract=off -fno-math-errno ${ARGN})
  # Parsing the intrinsics once, not for each file, saves a third of the time.
  set_target_properties(kernels_${isa} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_link_libraries(kernels_${isa} PRIVATE Threads::Threads)
  install(TARGETS kernels_${isa} LIBRARY DESTINATION ${package_dir}/lib)
  if(NPU_KERNEL_HOST)
    add_executable(kernel_host_${isa} tests/kernels/kernel_host.cpp)
    target_include_directories(kernel_host_${isa} PRIVATE ${kernel_dir})
    target_link_libraries(kernel_host_${isa} PRIVATE kernels_${isa})
  endif()
endfunction()

add_kernels(portable portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 avx2 -mavx2 -mfma -mf16c -mtune=haswell)
  set(avx512 -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -mtune=skylake-avx512 -mprefer-vector-width=512)
  add_kernels(avx512 avx512 ${avx512})
  add_kernels(avx512_vnni avx512 ${avx512} -mavx512vnni)
  check_cxx_compiler_flag(-mavx512bf16 NPU_HAS_ZEN4)
  if(NPU_HAS_ZEN4)
    add_kernels(zen4 zen4 ${avx512} -mavx512vnni -mavx512bf16)
    target_compile_definitions(kernels_portable PRIVATE NPU_HAS_ZEN4)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon neon)
  add_kernels(neon_dot neon -march=armv8.2-a+dotprod)
endif()

install(DIRECTORY backend model_repository DESTINATION ${package_dir}/share PATTERN __pycache__ EXCLUDE)
