find_package(OpenSSL REQUIRED) # which gRPC needs too
find_library(CQPOLL_GRPC_REFLECTION grpc++_reflection REQUIRED)
find_program(CQPOLL_GRPCURL grpcurl)

cqpoll_add_test_program(grpc_test
  SOURCES grpc/calls_test.cc grpc/channels_test.cc grpc/endings_test.cc grpc/endpoint_test.cc grpc/rollout_test.cc
          grpc/tls_test.cc
  LIBRARIES cqpoll::mock_control cqpoll::grpc mirror_proto OpenSSL::Crypto)
cqpoll_add_program(grpc_peer SOURCES grpc/grpc_peer.cc
                   LIBRARIES cqpoll::grpc cqpoll::flags PkgConfig::cqpoll_gflags mirror_proto ${CQPOLL_GRPC_REFLECTION})
target_compile_options(grpc_peer PRIVATE -O0)

# Each test has a strict fabric of its own.
cqpoll_test_on_mock(grpc COMMAND grpc_test)
cqpoll_test_on_mock(grpc.chaos OPTIONS --chaos=12 COMMAND grpc_test)
cqpoll_test_on_mock(grpc.urma.chaos ON urma OPTIONS --chaos=13 COMMAND grpc_test)
foreach(backend shm tcp)
  cqpoll_test_on_mock(grpc.${backend} ON ${backend} COMMAND grpc_test)
endforeach()
list(APPEND adapter_topics grpc_processes)
