# A project of its own, which tools/test-compatibility.sh builds twice. RELEASED_SOURCE names the release's source.
#   -DLIBRARY=released    builds the release's command, and the peer on the release's library.
#   -DLIBRARY=installed   builds the peer and the release's examples on the cqpoll that find_package() finds.
cmake_minimum_required(VERSION 3.25)
project(compatibility CXX)
set(examples ${RELEASED_SOURCE}/examples)

if(LIBRARY STREQUAL "released")
  # As a subproject it builds only what is linked here. Installing it would need every adapter.
  add_subdirectory(${RELEASED_SOURCE} cqpoll EXCLUDE_FROM_ALL)
  add_custom_target(released_command ALL DEPENDS cqpoll)
else()
  find_package(cqpoll 0.1 REQUIRED COMPONENTS flags prometheus protobuf thrift transport verbs_source)
endif()

find_program(PROTOC protoc REQUIRED)
add_custom_command(OUTPUT echo.pb.cc echo.pb.h DEPENDS ${examples}/echo.proto
                   COMMAND ${PROTOC} --proto_path=${examples} --cpp_out=. echo.proto)
add_library(echo_proto STATIC echo.pb.cc)
target_include_directories(echo_proto PUBLIC ${PROJECT_BINARY_DIR} ${RELEASED_SOURCE})
target_link_libraries(echo_proto PUBLIC cqpoll::protobuf)

add_executable(compatibility_peer peer.cc)
target_link_libraries(compatibility_peer PRIVATE echo_proto cqpoll::flags)

if(LIBRARY STREQUAL "installed")
  include(examples.cmake)
endif()
