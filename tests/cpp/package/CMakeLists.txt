# A project that knows finegrad only as an installed package.
cmake_minimum_required(VERSION 3.25)
project(user LANGUAGES CXX)

find_package(finegrad 0.1 REQUIRED)
add_executable(user user.cpp)
target_link_libraries(user PRIVATE finegrad::finegrad)
