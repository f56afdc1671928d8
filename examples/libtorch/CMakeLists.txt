cmake_minimum_required(VERSION 3.25)
project(train LANGUAGES CXX)

find_package(anygpu REQUIRED)
add_executable(train train.cpp)
target_link_libraries(train PRIVATE anygpu::anygpu)
