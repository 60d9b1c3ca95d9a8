cqpoll_add_library(thrift server_socket.cc socket.cc)
target_link_libraries(cqpoll_thrift PUBLIC cqpoll::transport PkgConfig::cqpoll_thrift Boost::headers PRIVATE cqpoll::stream)
