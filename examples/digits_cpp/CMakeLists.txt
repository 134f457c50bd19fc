cmake_minimum_required(VERSION 3.20)
project(digits LANGUAGES CXX)

find_package(ortt REQUIRED)

add_executable(digits digits.cc)
target_link_libraries(digits PRIVATE ortt::ortt)
