add_library(tutorial_service STATIC service.cc)
cqpoll_configure(tutorial_service)
target_link_libraries(tutorial_service PUBLIC cqpoll::transport)

cqpoll_add_program(example_tutorial SOURCES main.cc LIBRARIES tutorial_service cqpoll::flags)
if(GTest_FOUND AND TARGET cqpoll::mock)
  cqpoll_add_program(example_tutorial_test SOURCES service_test.cc
                     LIBRARIES cqpoll::mock_control tutorial_service GTest::gtest_main)
  target_compile_options(example_tutorial_test PRIVATE -O0) # for a shorter build
endif()
