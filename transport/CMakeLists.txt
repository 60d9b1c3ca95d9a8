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
  exposure.cc
  hello.cc
  ledger.cc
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
  rdma/device.cc
  rdma/device_choice.cc
  rdma/rdma_link.cc
  rdma/rdma_queue.cc
  rdma/receive_buffers.cc
  rdma/urma_loader.cc
  verbs/gid_merits.cc
  verbs/port_choice.cc
  verbs/survey.cc
  verbs/verbs_pair.cc
  verbs/verbs_port.cc)
set_source_files_properties(rdma/urma_loader.cc PROPERTIES COMPILE_DEFINITIONS
  "CQPOLL_URMA_MODULE=\"${CQPOLL_URMA_MODULE}.so\";CQPOLL_INSTALL_LIBDIR=\"${CMAKE_INSTALL_PREFIX}/lib\"")
target_link_libraries(cqpoll_transport PUBLIC cqpoll::runtime PRIVATE PkgConfig::cqpoll_verbs ${CMAKE_DL_LIBS})

cqpoll_optimise_across_files(cqpoll_transport)

add_subdirectory(asio)
add_subdirectory(flags)
add_subdirectory(stream)
add_subdirectory(urma)
foreach(adapter prometheus protobuf thrift)
  if(TARGET PkgConfig::cqpoll_${adapter})
    add_subdirectory(${adapter})
  endif()
endforeach()
