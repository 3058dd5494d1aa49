find_package(GTest CONFIG REQUIRED)

# One program for each folder of the source. The sanitizers run these, by their label.
add_custom_target(core_tests)
file(GLOB folders CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *)
foreach(folder ${folders})
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*_test.cpp)
  if(sources)
    add_executable(${folder}_test ${sources})
    target_include_directories(${folder}_test PRIVATE .)
    target_compile_options(${folder}_test PRIVATE -O0)
    target_link_libraries(${folder}_test PRIVATE finegrad GTest::gmock GTest::gtest_main)
    add_test(NAME ${folder} COMMAND ${folder}_test)
    set_tests_properties(${folder} PROPERTIES LABELS core)
    add_dependencies(core_tests ${folder}_test)
  endif()
endforeach()

# What tests/python/cpp runs, to compare the C++ API with PyTorch.
add_executable(peer peer.cpp)
target_compile_options(peer PRIVATE -O0)
target_link_libraries(peer PRIVATE finegrad)

function(finegrad_test_project name project program prefix)
  add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -DLIBRARY_BUILD=${PROJECT_BINARY_DIR}
    -DSCRATCH=${CMAKE_CURRENT_BINARY_DIR}/package -DGENERATOR=${CMAKE_GENERATOR}
    -DCOMPILER=${CMAKE_CXX_COMPILER} -DPROJECT=${PROJECT_SOURCE_DIR}/${project}
    -DPROGRAM=${program} -DPREFIX=${prefix}
    -P ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/package/install_and_use.cmake)
endfunction()
finegrad_test_project(package tests/cpp/package user "")
