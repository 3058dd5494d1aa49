find_package(benchmark CONFIG REQUIRED)

add_executable(eager_benchmark eager_benchmark.cpp)
target_link_libraries(eager_benchmark PRIVATE finegrad benchmark::benchmark_main)
