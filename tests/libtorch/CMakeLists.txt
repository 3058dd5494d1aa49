# A PyTorch C++ extension, which tests/python/libtorch loads.
add_library(libtorch_extension MODULE extension.cpp program.cpp)
target_compile_options(libtorch_extension PRIVATE -O0)
target_link_libraries(libtorch_extension PRIVATE finegrad::libtorch)

cmake_path(GET FINEGRAD_TORCH_INCLUDE PARENT_PATH wheel)
finegrad_test_project(libtorch_package examples/libtorch smoother ${wheel})
set_tests_properties(libtorch_package PROPERTIES
  PASS_REGULAR_EXPRESSION "replayed\ndecay 0.8\n.*linear2:addmm")

# Only so that clang-tidy knows how the example is compiled.
add_library(smoother OBJECT EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/examples/libtorch/smoother.cpp)
target_link_libraries(smoother PRIVATE finegrad::libtorch)
