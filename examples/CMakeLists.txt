add_executable(fit_filter fit_filter.cpp)
target_link_libraries(fit_filter PRIVATE finegrad::finegrad)

add_test(NAME example COMMAND fit_filter)
set_tests_properties(example PROPERTIES
  PASS_REGULAR_EXPRESSION "replayed\nweights 0.50 -0.30 0.20\n")

find_package(ZLIB QUIET)
finegrad_require("${ZLIB_FOUND}" zlib zlib1g-dev)
add_executable(fashion_mnist fashion_mnist.cpp)
target_link_libraries(fashion_mnist PRIVATE finegrad::finegrad ZLIB::ZLIB)
# These let the compiler vectorise the loop over a plane. Neither changes a result.
target_compile_options(fashion_mnist PRIVATE -fopenmp-simd -fno-trapping-math)
