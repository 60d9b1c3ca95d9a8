# What the adapters share. It has no public header.
cqpoll_add_library(stream backlog.cc monitor.cc pipe.cc)
target_link_libraries(cqpoll_stream PUBLIC cqpoll::transport)
cqpoll_optimise_across_files(cqpoll_stream)
