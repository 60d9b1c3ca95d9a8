cqpoll_add_library(transport
  acceptor.cc
  backend.cc
  connection.cc
  control_channel.cc
  endpoint.cc
  endpoint_data.cc
  hello.cc
  message.cc
  pool.cc
  reactor.cc
  sender.cc
  shard.cc
  socket.cc
  transport.cc
  transport_core.cc
  verbs/handles.cc
  verbs/port_choice.cc
  verbs/verbs_device.cc
  verbs/verbs_link.cc
  verbs/verbs_queue.cc)
target_link_libraries(cqpoll_transport PUBLIC cqpoll::runtime PRIVATE PkgConfig::verbs)

cqpoll_optimise_across_files(cqpoll_transport)

add_subdirectory(flags)
