cqpoll_add_library(protobuf caller.cc channel.cc controller.cc envelope.cc server.cc session.cc)
target_link_libraries(cqpoll_protobuf PUBLIC cqpoll::transport PkgConfig::cqpoll_protobuf PRIVATE cqpoll::stream $<BUILD_INTERFACE:Boost::headers>)
cqpoll_optimise_across_files(cqpoll_protobuf)
