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
  LIBRARIES cqpoll::flags cqpoll_mock_launcher Boost::json PkgConfig::glog)
target_compile_definitions(cqpoll PRIVATE CQPOLL_MOCK_DIRECTORY="${CQPOLL_MOCK_DIRECTORY}")
add_dependencies(cqpoll cqpoll_mock cqpoll_urma_on_mock)
