cqpoll_add_library(runtime
  blocking_pool.cc
  cpus.cc
  error.cc
  fd_watcher.cc
  log.cc
  poller.cc
  poller_access.cc
  poller_core.cc
  poller_counters.cc
  poller_group.cc
  poller_loop.cc
  poller_stop.cc
  poller_threads.cc
  process.cc
  runtime.cc
  scope/owned.cc
  scope/scope.cc
  timer_queue.cc
  topology.cc
  uninherited_fd.cc
  worker/process_watch.cc
  worker/worker.cc)
target_link_libraries(cqpoll_runtime PRIVATE cqpoll_needs::glog PkgConfig::cqpoll_hwloc Threads::Threads ${CMAKE_DL_LIBS})
cqpoll_optimise_across_files(cqpoll_runtime)

# The ready-made sources are separate libraries, so that the runtime itself needs no RDMA library.
if(cqpoll_builds_verbs_source)
  cqpoll_add_library(verbs_source verbs_source.cc)
  target_link_libraries(cqpoll_verbs_source PUBLIC cqpoll::runtime PkgConfig::cqpoll_verbs)
endif()
if(TARGET umdk::urma)
  cqpoll_add_library(urma_source urma_source.cc)
  target_link_libraries(cqpoll_urma_source PUBLIC cqpoll::runtime umdk::urma)
endif()
if(cqpoll_builds_mock)
  cqpoll_add_library(urma_source_on_mock STATIC EXCLUDE_FROM_ALL urma_source.cc)
  target_link_libraries(cqpoll_urma_source_on_mock PUBLIC cqpoll::runtime cqpoll_mock_urma)
endif()
