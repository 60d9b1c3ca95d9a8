cqpoll_add_library(prometheus collector.cc)
target_link_libraries(cqpoll_prometheus PUBLIC cqpoll::transport PkgConfig::cqpoll_prometheus)
