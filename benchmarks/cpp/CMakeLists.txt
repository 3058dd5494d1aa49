find_package(benchmark CONFIG REQUIRED)

add_executable(eager_benchmark eager_benchmark.cpp)
target_link_libraries(eager_benchmark PRIVATE finegrad benchmark::benchmark_main)

# Three workloads written by hand, which benchmarks/handwritten.py loads. They stand for the limit,
# so they are compiled for this very processor, and may round differently from PyTorch.
# GCC 12 mistakes its own AVX-512 headers for reads of unset values.
file(GLOB handwritten_sources CONFIGURE_DEPENDS handwritten/*.cpp)
add_library(handwritten MODULE ${handwritten_sources})
set(by_hand_options -O3 -march=native -ffp-contract=fast -fno-trapping-math -Wno-uninitialized)
target_compile_options(handwritten PRIVATE ${by_hand_options})
target_link_libraries(handwritten PRIVATE Eigen3::Eigen OpenMP::OpenMP_CXX)
set_target_properties(handwritten PROPERTIES
  CXX_VISIBILITY_PRESET default
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/handwritten)

if(FINEGRAD_LIBTORCH)
  add_executable(libtorch_benchmark EXCLUDE_FROM_ALL libtorch_benchmark.cpp)
  target_compile_definitions(libtorch_benchmark PRIVATE AT_PER_OPERATOR_HEADERS)
  target_link_libraries(libtorch_benchmark PRIVATE finegrad::libtorch)
endif()

# What benchmarks/features/dagnet.py runs.
add_executable(dagnet_benchmark dagnet/main.cpp dagnet/by_hand.cpp)
set_source_files_properties(dagnet/by_hand.cpp PROPERTIES COMPILE_OPTIONS "${by_hand_options}")
target_link_libraries(dagnet_benchmark PRIVATE finegrad Eigen3::Eigen OpenMP::OpenMP_CXX)
