cqpoll_add_library(transport
  api/blocking_connect.cc
  api/listener.cc
  api/transport.cc
  backends/providers.cc
  backends/rdma/protection_domain.cc
  backends/rdma/rdma_device.cc
  backends/rdma/rdma_link.cc
  backends/rdma/rdma_poller.cc
  backends/rdma/rdma_provider.cc
  backends/rdma/receive_buffers.cc
  backends/rdma/urma/urma_loader.cc
  backends/rdma/verbs/device_info.cc
  backends/rdma/verbs/gid_rank.cc
  backends/rdma/verbs/port_choice.cc
  backends/rdma/verbs/verbs_port.cc
  backends/rdma/verbs/verbs_queue_pair.cc
  backends/tcp/tcp_link.cc
  backends/tcp/tcp_poller.cc
  backends/tcp/tcp_provider.cc
  connection/connection.cc
  connection/connection_registry.cc
  connection/endpoint.cc
  connection/endpoint_ending.cc
  connection/endpoint_opening.cc
  connection/rma.cc
  connection/rx_queue.cc
  connection/sender.cc
  connection/tx_queue.cc
  lane/lane.cc
  lane/lane_reaper.cc
  lane/lane_tx.cc
  lane/shard.cc
  lane/watchdog.cc
  memory/exposure.cc
  memory/message.cc
  memory/pool.cc
  memory/registered_memory.cc
  setup/client_handshake.cc
  setup/device_set.cc
  setup/handshake.cc
  setup/listener_core.cc
  setup/server_handshake.cc
  setup/socket.cc
  setup/transport_core.cc
  wire/hello.cc)
set_source_files_properties(backends/rdma/urma/urma_loader.cc PROPERTIES COMPILE_DEFINITIONS
  "CQPOLL_URMA_MODULE=\"${CQPOLL_URMA_MODULE}.so\";CQPOLL_INSTALL_LIBDIR=\"${CMAKE_INSTALL_PREFIX}/lib\"")
target_link_libraries(cqpoll_transport PUBLIC cqpoll::runtime PRIVATE PkgConfig::cqpoll_verbs ${CMAKE_DL_LIBS})

cqpoll_optimise_across_files(cqpoll_transport)

add_subdirectory(backends/rdma/urma)
add_subdirectory(flags)
add_subdirectory(adapters/stream)
add_subdirectory(adapters/asio)
foreach(adapter prometheus protobuf thrift)
  if(TARGET PkgConfig::cqpoll_${adapter})
    add_subdirectory(adapters/${adapter})
  endif()
endforeach()
