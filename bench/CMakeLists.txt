cqpoll_add_program(raw_verbs_echo SOURCES raw_verbs_echo.cc LIBRARIES cqpoll::transport PkgConfig::cqpoll_verbs)
cqpoll_add_program(echo_one_thread SOURCES echo_one_thread.cc LIBRARIES cqpoll::transport)
cqpoll_add_program(idle_connections SOURCES idle_connections.cc LIBRARIES cqpoll::transport)

# The rest are built only for this target, which bench/compare asks for.
add_custom_target(benchmarks)
add_dependencies(benchmarks raw_verbs_echo echo_one_thread idle_connections)
function(cqpoll_add_benchmark name)
  cqpoll_add_program(${name} SOURCES ${name}.cc LIBRARIES cqpoll::transport ${ARGN})
  set_target_properties(${name} PROPERTIES EXCLUDE_FROM_ALL ON)
  add_dependencies(benchmarks ${name})
endfunction()

cqpoll_add_benchmark(floors)
if(TARGET cqpoll::flags)
  cqpoll_add_benchmark(sending_threads cqpoll::flags PkgConfig::cqpoll_gflags)
  cqpoll_add_benchmark(streams cqpoll::flags PkgConfig::cqpoll_gflags)
endif()
cqpoll_find_module(benchmark benchmark)
if(TARGET PkgConfig::cqpoll_benchmark)
  cqpoll_add_benchmark(parts PkgConfig::cqpoll_benchmark)
endif()

if(TARGET cqpoll::asio)
  cqpoll_add_benchmark(asio_echo cqpoll::asio)
endif()
if(TARGET echo_proto)
  cqpoll_add_benchmark(protobuf_echo echo_proto)
endif()
if(TARGET echo_thrift)
  cqpoll_add_benchmark(thrift_echo echo_thrift)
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
  cqpoll_add_benchmark(grpc_echo grpc_proto)
endif()
