# Also a project of its own, built against an installed cqpoll.
cmake_minimum_required(VERSION 3.22)
project(lost_wakeup CXX)
set(CMAKE_CXX_STANDARD 20)
if(PROJECT_IS_TOP_LEVEL)
  find_package(cqpoll REQUIRED)
  find_package(GTest REQUIRED)
endif()

add_executable(lost_wakeup main.cc)
target_link_libraries(lost_wakeup ibverbs)

add_executable(lost_wakeup_test wait_test.cc)
target_link_libraries(lost_wakeup_test cqpoll::mock_control GTest::gtest_main)
