cqpoll_add_program(cqpoll
  SOURCES
    cqpoll/main.cc
    cqpoll/mock_command.cc
    cqpoll/perf_command.cc
    cqpoll/perf/client.cc
    cqpoll/perf/local_server.cc
    cqpoll/perf/report.cc
    cqpoll/perf/server.cc
    cqpoll/perf/settings.cc
    cqpoll/perf/workload.cc
  LIBRARIES cqpoll::flags cqpoll_mock_launcher Boost::json PkgConfig::cqpoll_glog)
target_compile_definitions(cqpoll PRIVATE CQPOLL_MOCK_DIRECTORY="${CQPOLL_MOCK_DIRECTORY}")
add_dependencies(cqpoll cqpoll_mock cqpoll_urma_on_mock)
add_executable(cqpoll::command ALIAS cqpoll)
set_target_properties(cqpoll PROPERTIES EXPORT_NAME command)
if(BUILD_SHARED_LIBS)
  set_target_properties(cqpoll PROPERTIES INSTALL_RPATH $ORIGIN/../lib)
endif()
