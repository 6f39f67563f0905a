cmake_minimum_required(VERSION 3.18)
project(mmlu_fast LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_native NOMINSIZE module.cpp token_tree.cpp cpu_ops.cpp)
target_link_libraries(_native PRIVATE Threads::Threads)

# The vector loops are compiled once for each instruction set; cpu_ops.cpp picks one at run time.
function(add_vector_loops name lanes)
  add_library(${name} OBJECT vector_loops.cpp)
  target_compile_definitions(${name} PRIVATE LOOPS_NAME=${name}_loops LANES=${lanes})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_sources(_native PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

if(MSVC)
  add_vector_loops(portable 1)  # MSVC has no vector types
else()
  add_vector_loops(portable 4 -O3 -ffp-contract=fast)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    add_vector_loops(avx2 8 -O3 -ffp-contract=fast -mavx2 -mfma)
    add_vector_loops(avx512 16 -O3 -ffp-contract=fast -mavx512f -mfma)
    target_compile_definitions(_native PRIVATE X86_DISPATCH)
    include(CheckCXXSourceCompiles)
    check_cxx_source_compiles("int main() { return __builtin_cpu_supports(\"avx512bf16\"); }" KNOWS_BFLOAT16)
    if(KNOWS_BFLOAT16)
      add_vector_loops(avx512_bf16 16 -O3 -ffp-contract=fast -mavx512f -mfma -mavx512bw -mavx512bf16)
      target_compile_definitions(_native PRIVATE BFLOAT16_DISPATCH)
    endif()
  endif()
endif()

# With GCC on Linux, libgomp is the pool that torch already runs, so our loops and its matmuls
# take turns on the same threads. Elsewhere a second OpenMP runtime would clash with torch's.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  find_package(OpenMP)
  if(OpenMP_CXX_FOUND)
    target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)
  endif()
endif()

install(TARGETS _native LIBRARY DESTINATION mmlu_fast)
