cqpoll_add_library(transport
  acceptor.cc
  answerer.cc
  backend.cc
  connection.cc
  control_channel.cc
  device_set.cc
  dialer.cc
  endpoint.cc
  endpoint_data.cc
  endpoint_opening.cc
  hello.cc
  message.cc
  one_sided.cc
  pool.cc
  reactor.cc
  registered_memory.cc
  sender.cc
  shard.cc
  socket.cc
  transport.cc
  transport_core.cc
  watchdog.cc
  tcp/tcp_link.cc
  tcp/tcp_queue.cc
  verbs/handles.cc
  verbs/port_choice.cc
  verbs/receive_buffers.cc
  verbs/verbs_device.cc
  verbs/verbs_link.cc
  verbs/verbs_queue.cc)
target_link_libraries(cqpoll_transport PUBLIC cqpoll::runtime PRIVATE PkgConfig::verbs)

cqpoll_optimise_across_files(cqpoll_transport)

add_subdirectory(flags)
