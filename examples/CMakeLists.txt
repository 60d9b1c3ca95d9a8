# For a shorter build.
add_link_options(-fno-lto)

cqpoll_add_program(example_echo SOURCES echo.cc LIBRARIES cqpoll::flags)
cqpoll_add_program(example_lifetimes SOURCES lifetimes.cc LIBRARIES cqpoll::transport)
cqpoll_add_program(example_in_place SOURCES in_place.cc LIBRARIES cqpoll::transport)
cqpoll_add_program(example_kv_cache SOURCES kv_cache.cc LIBRARIES cqpoll::flags)
cqpoll_add_program(example_one_sided SOURCES one_sided.cc LIBRARIES cqpoll::transport)
cqpoll_add_program(example_own_cq SOURCES own_cq.cc LIBRARIES cqpoll::verbs_source)
if(TARGET cqpoll::mock)
  cqpoll_add_program(example_own_jfc SOURCES own_jfc.cc LIBRARIES cqpoll::urma_source_on_mock)
endif()

if(TARGET cqpoll::asio)
  cqpoll_add_program(example_asio_echo SOURCES asio_echo.cc LIBRARIES cqpoll::asio cqpoll::flags)
  cqpoll_add_program(example_asio_rollout SOURCES asio_rollout.cc LIBRARIES cqpoll::asio cqpoll::flags)
  target_compile_options(example_asio_rollout PRIVATE -O0) # for a shorter build
endif()
if(TARGET cqpoll::prometheus)
  cqpoll_add_program(example_metrics SOURCES metrics.cc LIBRARIES cqpoll::prometheus)
endif()
if(TARGET cqpoll::protobuf AND CQPOLL_PROTOC)
  cqpoll_add_generated(echo_proto FROM echo.proto COMMAND ${CQPOLL_PROTOC} --cpp_out=${CQPOLL_GENERATED}
                       OUTPUT echo.pb.cc echo.pb.h LIBRARIES cqpoll::protobuf)
  cqpoll_add_program(example_protobuf_echo SOURCES protobuf_echo.cc LIBRARIES echo_proto cqpoll::flags)
endif()
if(TARGET echo_proto AND TARGET cqpoll::prometheus)
  cqpoll_add_generated(key_value_proto FROM key_value.proto COMMAND ${CQPOLL_PROTOC} --cpp_out=${CQPOLL_GENERATED}
                       OUTPUT key_value.pb.cc key_value.pb.h LIBRARIES cqpoll::protobuf)
  cqpoll_add_program(example_key_value SOURCES key_value/main.cc LIBRARIES key_value_proto cqpoll::prometheus cqpoll::flags)
endif()
if(TARGET cqpoll::grpc AND TARGET PkgConfig::cqpoll_protobuf AND CQPOLL_PROTOC AND CQPOLL_GRPC_PLUGIN)
  cqpoll_add_generated(mirror_proto FROM mirror.proto
                       COMMAND ${CQPOLL_PROTOC} --cpp_out=${CQPOLL_GENERATED} --grpc_out=${CQPOLL_GENERATED}
                               --plugin=protoc-gen-grpc=${CQPOLL_GRPC_PLUGIN}
                       OUTPUT mirror.pb.cc mirror.pb.h mirror.grpc.pb.cc mirror.grpc.pb.h
                       LIBRARIES PkgConfig::cqpoll_grpc PkgConfig::cqpoll_protobuf)
  cqpoll_add_program(example_grpc_echo SOURCES grpc_echo.cc LIBRARIES mirror_proto cqpoll::grpc cqpoll::flags)
endif()
if(TARGET cqpoll::thrift AND CQPOLL_THRIFT)
  cqpoll_add_generated(echo_thrift FROM echo.thrift COMMAND ${CQPOLL_THRIFT} --gen cpp:no_skeleton -out ${CQPOLL_GENERATED}
                       OUTPUT Mirror.cpp Mirror.h LIBRARIES cqpoll::thrift)
  cqpoll_add_program(example_thrift_echo SOURCES thrift_echo.cc LIBRARIES echo_thrift cqpoll::flags)
endif()

add_subdirectory(tutorial)

if(GTest_FOUND AND TARGET cqpoll::mock)
  cqpoll_add_program(example_echo_test SOURCES echo_test.cc
                     LIBRARIES cqpoll::mock_control cqpoll::transport GTest::gtest_main)
  target_compile_options(example_echo_test PRIVATE -O0) # for a shorter build
  add_subdirectory(lost_wakeup)
  cqpoll_configure(lost_wakeup)
  cqpoll_configure(lost_wakeup_test)
endif()
