cqpoll_add_program(raw_verbs_echo SOURCES raw_verbs_echo.cc LIBRARIES cqpoll::transport PkgConfig::cqpoll_verbs)
cqpoll_add_program(echo_one_thread SOURCES echo_one_thread.cc LIBRARIES cqpoll::transport)
cqpoll_add_program(idle_connections SOURCES idle_connections.cc LIBRARIES cqpoll::transport)

# Built only when they are named, as bench/adapters.sh does.
function(cqpoll_add_adapter_benchmark name)
  cqpoll_add_program(${name} SOURCES ${name}.cc LIBRARIES cqpoll::transport ${ARGN})
  set_target_properties(${name} PROPERTIES EXCLUDE_FROM_ALL ON)
endfunction()

cqpoll_add_adapter_benchmark(asio_echo cqpoll::asio)
if(TARGET echo_proto)
  cqpoll_add_adapter_benchmark(protobuf_echo echo_proto)
endif()
if(TARGET echo_thrift)
  cqpoll_add_adapter_benchmark(thrift_echo echo_thrift)
endif()

find_program(CQPOLL_GRPC_PLUGIN grpc_cpp_plugin)
if(CQPOLL_GRPC_PLUGIN AND TARGET echo_proto)
  cqpoll_find_module(grpc grpc++)
endif()
if(TARGET PkgConfig::cqpoll_grpc)
  cqpoll_add_generated(grpc_proto FROM grpc_echo.proto
    COMMAND ${CQPOLL_PROTOC} --cpp_out=${CQPOLL_GENERATED} --grpc_out=${CQPOLL_GENERATED} --plugin=protoc-gen-grpc=${CQPOLL_GRPC_PLUGIN}
    OUTPUT grpc_echo.pb.cc grpc_echo.pb.h grpc_echo.grpc.pb.cc grpc_echo.grpc.pb.h
    LIBRARIES PkgConfig::cqpoll_grpc PkgConfig::cqpoll_protobuf)
  cqpoll_add_adapter_benchmark(grpc_echo grpc_proto)
endif()
