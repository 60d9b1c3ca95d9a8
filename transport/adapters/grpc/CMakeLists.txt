cqpoll_add_library(grpc
  addresses.cc
  connection_table.cc
  connector.cc
  engine.cc
  listener.cc
  plain_socket.cc
  slice_io.cc
  socket_watcher.cc)
target_link_libraries(cqpoll_grpc PUBLIC cqpoll::transport PkgConfig::cqpoll_grpc PRIVATE cqpoll::stream $<BUILD_INTERFACE:Boost::headers>)
cqpoll_optimise_across_files(cqpoll_grpc)
