cqpoll_add_test_program(asio_test SOURCES adapters/asio_test.cc adapters/asio_tokens_test.cc adapters/stream_test.cc
                        LIBRARIES cqpoll::mock_control cqpoll::asio)
cqpoll_test_on_mock(asio COMMAND asio_test)
cqpoll_test_on_mock(example.asio_echo COMMAND example_asio_echo)
cqpoll_test_on_mock(example.asio_echo.driven COMMAND example_asio_echo --driven)
cqpoll_test_on_mock(example.asio_rollout COMMAND example_asio_rollout)
set_tests_properties(example.asio_rollout PROPERTIES PASS_REGULAR_EXPRESSION
  "old server: old client over plain TCP, new client over plain TCP\nnew server: old client over plain TCP, new client over verbs\n")
set(adapter_suites asio)

if(TARGET echo_proto)
  cqpoll_add_test_program(protobuf_test
    SOURCES adapters/protobuf/brpc_peer.cc adapters/protobuf/brpc_test.cc adapters/protobuf/channel_test.cc
            adapters/protobuf/contents_test.cc adapters/protobuf/replicas_test.cc adapters/protobuf/server_test.cc
    LIBRARIES verbs_fixture cqpoll::mock_control echo_proto)
  cqpoll_test_on_mock(protobuf COMMAND protobuf_test)
  cqpoll_test_on_mock(example.protobuf_echo COMMAND example_protobuf_echo)
  list(APPEND adapter_suites protobuf)
  # tools/test-compatibility.sh builds its own copies. This target gives the linter a compile command.
  cqpoll_add_program(compatibility_peer SOURCES compatibility/peer.cc LIBRARIES echo_proto cqpoll::flags)
  set_target_properties(compatibility_peer PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
if(TARGET echo_thrift)
  cqpoll_add_test_program(thrift_test SOURCES adapters/thrift_test.cc LIBRARIES cqpoll::mock_control echo_thrift)
  cqpoll_test_on_mock(thrift COMMAND thrift_test)
  cqpoll_test_on_mock(example.thrift_echo COMMAND example_thrift_echo)
  list(APPEND adapter_suites thrift)
endif()

if(TARGET echo_proto AND TARGET echo_thrift)
  cqpoll_add_program(ending_subject SOURCES adapters/ending_subject.cc LIBRARIES cqpoll::asio echo_proto echo_thrift GTest::gtest)
  target_compile_options(ending_subject PRIVATE -O0)
  cqpoll_add_test_program(endings_test SOURCES adapters/endings_test.cc LIBRARIES cqpoll::mock_control cqpoll::transport)
  target_compile_definitions(endings_test PRIVATE CQPOLL_ENDING_SUBJECT="$<TARGET_FILE:ending_subject>")
  add_dependencies(endings_test ending_subject)
  cqpoll_test_on_mock(endings COMMAND endings_test)
  list(APPEND adapter_suites endings)
endif()

# A sanitizer has an operator new of its own.
if(TARGET echo_proto AND NOT CQPOLL_SANITIZE)
  cqpoll_add_test_program(out_of_memory_test SOURCES promises/out_of_memory_test.cc
                          LIBRARIES cqpoll::mock_control echo_proto ${CMAKE_DL_LIBS})
  cqpoll_test_on_mock(out_of_memory COMMAND out_of_memory_test)
  list(APPEND adapter_suites out_of_memory)
endif()

if(TARGET example_key_value)
  list(APPEND adapter_topics key_value)
endif()
if(TARGET cqpoll::prometheus)
  cqpoll_test_on_mock(example.metrics COMMAND example_metrics)
  list(APPEND adapter_topics metrics)
endif()

# Beast takes minutes to compile with a sanitizer.
if(NOT CQPOLL_SANITIZE)
  foreach(suite IN LISTS adapter_suites)
    cqpoll_test_on_mock(${suite}.urma.chaos ON urma OPTIONS --chaos=9 COMMAND ${suite}_test --gtest_filter=-*Brpc*)
    foreach(backend shm tcp)
      cqpoll_test_on_mock(${suite}.${backend} ON ${backend} COMMAND ${suite}_test --gtest_filter=-*.DataAndCreditInOneBatch*:*Brpc*)
    endforeach()
  endforeach()
  if(TARGET echo_proto)
    cqpoll_test_on_mock(protobuf.brpc.chaos OPTIONS --chaos=9 COMMAND protobuf_test --gtest_filter=*Brpc*:*/brpc)
  endif()
  if(TARGET endings_test)
    cqpoll_test_on_mock(endings.brpc.tcp ON tcp COMMAND endings_test --gtest_filter=Brpc*)
  endif()
  find_package(OpenSSL QUIET)
  if(TARGET echo_proto AND TARGET echo_thrift AND OpenSSL_FOUND)
    cqpoll_add_program(framework SOURCES adapters/framework.cc adapters/frameworks_on_asio.cc
                       LIBRARIES cqpoll::asio cqpoll::flags echo_proto echo_thrift OpenSSL::SSL)
    target_compile_options(framework PRIVATE -O0 -g0)
    list(APPEND adapter_topics frameworks)
  endif()
endif()
