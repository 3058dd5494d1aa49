cmake_minimum_required(VERSION 3.25)
project(finegrad VERSION 0.1.0 LANGUAGES CXX)

option(FINEGRAD_PYTHON "Build the Python extension" OFF)
option(FINEGRAD_LIBTORCH "Build the libtorch adapter, as finegrad::libtorch" OFF)
option(FINEGRAD_TESTS "Build the C++ tests, examples and benchmarks" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Contraction would round a * b + c differently from PyTorch, and from one SIMD target to the next.
add_compile_options(-Wall -Wextra -ffp-contract=off)
# Every op reads thread-local state, and by default a shared library pays a call for each read. The
# loader has little room for this model, so such variables must stay small.
add_compile_options(-ftls-model=initial-exec -fno-plt)

include(cmake/dependencies.cmake)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS src/finegrad/*.cpp)
add_library(finegrad STATIC ${core_sources})
add_library(finegrad::finegrad ALIAS finegrad)
target_include_directories(finegrad PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src>)
target_compile_features(finegrad PUBLIC cxx_std_20)
target_link_libraries(finegrad PRIVATE $<BUILD_INTERFACE:finegrad_dependencies>)
include(cmake/page.cmake)

# Where GCC 12 vectorises part of a loop that holds `flag ? a + b : b` on AVX-512's vectors, it takes
# the flag for a mask, and so adds in the first lane alone. These sources are vectorised by hand.
file(GLOB simd_sources CONFIGURE_DEPENDS src/finegrad/kernels/simd/*.cpp)
set_source_files_properties(${simd_sources} PROPERTIES COMPILE_OPTIONS -fno-tree-slp-vectorize)

# The wheel holds only the extension.
if(NOT SKBUILD)
  include(cmake/install.cmake)
endif()

if(FINEGRAD_PYTHON)
  add_subdirectory(python)
endif()
if(FINEGRAD_LIBTORCH)
  add_subdirectory(adapters/libtorch)
endif()
if(FINEGRAD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(benchmarks/cpp)
  add_subdirectory(examples)
  add_subdirectory(tests/fuzz)
  if(FINEGRAD_LIBTORCH)
    add_subdirectory(tests/libtorch)
    add_subdirectory(tests/python/devices/stand_in)
  endif()
endif()
