cqpoll_add_library(protobuf
  call_table.cc
  channel.cc
  client_core.cc
  client_core_connection.cc
  controller.cc
  dispatcher.cc
  envelope.cc
  reply_queue.cc
  server.cc
  session.cc)
target_link_libraries(cqpoll_protobuf PUBLIC cqpoll::transport PkgConfig::cqpoll_protobuf PRIVATE cqpoll::stream $<BUILD_INTERFACE:Boost::headers>)
cqpoll_optimise_across_files(cqpoll_protobuf)
