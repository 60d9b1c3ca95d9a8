cqpoll_add_program(cqpoll
  SOURCES
    cqpoll/command_line.cc
    cqpoll/doctor_command.cc
    cqpoll/doctor/diagnose.cc
    cqpoll/doctor/examine.cc
    cqpoll/doctor/host.cc
    cqpoll/doctor/peer.cc
    cqpoll/doctor/report.cc
    cqpoll/doctor/self_test.cc
    cqpoll/flag_file.cc
    cqpoll/gflags_reading.cc
    cqpoll/loopback.cc
    cqpoll/main.cc
    cqpoll/mock_command.cc
    cqpoll/perf_command.cc
    cqpoll/perf/batch_flow.cc
    cqpoll/perf/client.cc
    cqpoll/perf/local_server.cc
    cqpoll/perf/report.cc
    cqpoll/perf/server.cc
    cqpoll/perf/settings.cc
    cqpoll/perf/workload.cc
  LIBRARIES cqpoll::flags cqpoll_mock_launcher Boost::json cqpoll_needs::glog ${CMAKE_DL_LIBS})
cqpoll_find_module(exposer prometheus-cpp-pull)
if(TARGET cqpoll::prometheus AND TARGET PkgConfig::cqpoll_exposer)
  target_sources(cqpoll PRIVATE cqpoll/perf/metrics.cc)
  target_link_libraries(cqpoll PRIVATE cqpoll::prometheus PkgConfig::cqpoll_exposer)
else()
  target_sources(cqpoll PRIVATE cqpoll/perf/without_metrics.cc)
endif()
target_compile_definitions(cqpoll PRIVATE CQPOLL_MOCK_DIRECTORY="${CQPOLL_MOCK_DIRECTORY}")
add_dependencies(cqpoll cqpoll_preloaded_libraries cqpoll_urma_on_mock)
add_executable(cqpoll::command ALIAS cqpoll)
set_target_properties(cqpoll PROPERTIES EXPORT_NAME command)
if(BUILD_SHARED_LIBS)
  set_target_properties(cqpoll PROPERTIES INSTALL_RPATH $ORIGIN/../lib)
endif()
