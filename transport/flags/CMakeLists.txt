cqpoll_add_library(flags flags.cc)
target_link_libraries(cqpoll_flags PUBLIC cqpoll::transport PkgConfig::cqpoll_gflags)
