add_executable(fit_filter fit_filter.cpp)
target_link_libraries(fit_filter PRIVATE finegrad::finegrad)

add_test(NAME example COMMAND fit_filter)
set_tests_properties(example PROPERTIES
  PASS_REGULAR_EXPRESSION "replayed\nweights 0.50 -0.30 0.20\n")
