cmake_minimum_required(VERSION 3.25)
project(cqpoll VERSION 0.1.0 LANGUAGES CXX)

option(CQPOLL_BUILD_TESTS "Build the tests, where their packages are installed" ${PROJECT_IS_TOP_LEVEL})
option(CQPOLL_WERROR "Treat compiler warnings as errors" OFF)
set(CQPOLL_SANITIZE "" CACHE STRING "What to give -fsanitize=, such as address,undefined or thread")

include(cmake/targets.cmake)

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(verbs REQUIRED IMPORTED_TARGET libibverbs)
find_package(gflags REQUIRED)
find_package(Boost 1.81 CONFIG REQUIRED COMPONENTS json)
pkg_check_modules(glog REQUIRED IMPORTED_TARGET libglog)

add_subdirectory(mock_verbs)
add_subdirectory(runtime)
add_subdirectory(transport)
add_subdirectory(tools)
add_subdirectory(bench)
