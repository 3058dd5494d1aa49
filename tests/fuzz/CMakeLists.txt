# Each target as a plain test. run.sh builds them for libFuzzer.
add_library(fuzz_replay OBJECT replay.cpp)
foreach(name idx safetensors wiring)
  add_executable(${name}_fuzzer ${name}_fuzzer.cpp)
  target_compile_options(${name}_fuzzer PRIVATE -O0)
  target_link_libraries(${name}_fuzzer PRIVATE fuzz_replay finegrad)
  add_test(NAME ${name}_fuzzer COMMAND ${name}_fuzzer)
  set_tests_properties(${name}_fuzzer PROPERTIES LABELS core)
  add_dependencies(core_tests ${name}_fuzzer)
endforeach()

find_package(ZLIB REQUIRED)
target_include_directories(idx_fuzzer PRIVATE ${PROJECT_SOURCE_DIR}/examples)
target_link_libraries(idx_fuzzer PRIVATE ZLIB::ZLIB)

# Only for the command that clang-tidy needs.
add_library(fuzz_libfuzzer OBJECT EXCLUDE_FROM_ALL libfuzzer.cpp)
