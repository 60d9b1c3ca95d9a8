# A gRPC project of its own, which takes cqpoll from an installed package.
cmake_minimum_required(VERSION 3.22)
project(outside_grpc C CXX)

find_package(Protobuf CONFIG REQUIRED)
find_package(gRPC CONFIG REQUIRED)
find_package(cqpoll 0.2 REQUIRED COMPONENTS flags grpc)

add_executable(echo ../grpc_echo.cc)
target_link_libraries(echo PRIVATE cqpoll::grpc cqpoll::flags gRPC::grpc++ protobuf::libprotobuf)

cmake_path(GET PROJECT_SOURCE_DIR PARENT_PATH examples)
set(from_proto TARGET echo PROTOS ${examples}/mirror.proto IMPORT_DIRS ${examples})
protobuf_generate(${from_proto})
protobuf_generate(${from_proto} LANGUAGE grpc GENERATE_EXTENSIONS .grpc.pb.h .grpc.pb.cc
                  PLUGIN "protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>")
target_include_directories(echo PRIVATE ${PROJECT_BINARY_DIR})

enable_testing()
cqpoll_add_mock_test(NAME verbs OPTIONS --strict COMMAND echo --urma_backend=verbs)
cqpoll_add_mock_test(NAME urma OPTIONS --strict COMMAND echo --urma_backend=urma)
