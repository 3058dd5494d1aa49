# A project of its own. CMAKE_PREFIX_PATH names where finegrad and libtorch are installed.
cmake_minimum_required(VERSION 3.25)
project(smoother LANGUAGES CXX)

find_package(finegrad 0.1 REQUIRED COMPONENTS libtorch)
add_executable(smoother smoother.cpp)
target_link_libraries(smoother PRIVATE finegrad::libtorch)
