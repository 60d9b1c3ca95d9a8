function(cqpoll_add_test_program name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "SOURCES;LIBRARIES")
  cqpoll_add_program(${name} SOURCES ${test_SOURCES} LIBRARIES ${test_LIBRARIES} GTest::gtest_main)
  # What they test is optimised in its own target; optimising the tests themselves only slows the build.
  target_compile_options(${name} PRIVATE -O0)
endfunction()

# cqpoll_test_on_mock(NAME [OPTIONS launcher options...] COMMAND program arguments...)
function(cqpoll_test_on_mock name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "OPTIONS;COMMAND")
  list(POP_FRONT test_COMMAND program)
  add_test(NAME ${name} COMMAND cqpoll mock ${test_OPTIONS} -- $<TARGET_FILE:${program}> ${test_COMMAND})
endfunction()

add_library(verbs_fixture STATIC conformance/verbs_fixture.cc)
cqpoll_configure(verbs_fixture)
target_compile_options(verbs_fixture PRIVATE -O1)
target_link_libraries(verbs_fixture PUBLIC GTest::gtest PkgConfig::verbs)

cqpoll_add_test_program(conformance_test
  SOURCES
    conformance/events_test.cc
    conformance/process_test.cc
    conformance/protection_test.cc
    conformance/resources_test.cc
    conformance/retry_test.cc
    conformance/srq_test.cc
    conformance/state_machine_test.cc
    conformance/transfer_test.cc
    conformance/work_queue_test.cc
  LIBRARIES verbs_fixture)
cqpoll_add_test_program(runtime_test
  SOURCES runtime/poller_group_test.cc runtime/poller_test.cc runtime/verbs_source_test.cc
  LIBRARIES cqpoll::verbs_source verbs_fixture)
cqpoll_add_test_program(transport_test
  SOURCES transport/ending_test.cc transport/message_test.cc transport/protocol_test.cc transport/traffic_test.cc
  LIBRARIES cqpoll::transport verbs_fixture)

foreach(suite conformance runtime transport)
  cqpoll_test_on_mock(${suite} COMMAND ${suite}_test)
endforeach()

# A sanitizer allocates and makes system calls of its own.
if(NOT CQPOLL_SANITIZE)
  cqpoll_add_test_program(hot_path_test SOURCES transport/hot_path_test.cc LIBRARIES cqpoll::transport)
  cqpoll_test_on_mock(hot_path COMMAND hot_path_test)
endif()

cqpoll_test_on_mock(example.echo COMMAND example_echo)
cqpoll_test_on_mock(example.own_cq COMMAND example_own_cq)
cqpoll_test_on_mock(bench.raw_verbs_echo COMMAND raw_verbs_echo 0.1)
cqpoll_test_on_mock(bench.echo_one_thread COMMAND echo_one_thread 100)

foreach(command mock perf)
  add_test(NAME command.${command} COMMAND Python3::Interpreter -B -m unittest test_${command}_command
           WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/tools)
  set_tests_properties(command.${command} PROPERTIES
    ENVIRONMENT "CQPOLL_BIN=${PROJECT_BINARY_DIR}/bin;CQPOLL_SANITIZE=${CQPOLL_SANITIZE}")
endforeach()
