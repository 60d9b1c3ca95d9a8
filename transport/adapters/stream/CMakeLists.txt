# What the adapters share. This library has no public header, so its users need Boost only to be built.
cqpoll_add_library(stream accept_queue.cc inherited.cc monitor.cc pipe.cc)
target_link_libraries(cqpoll_stream PUBLIC cqpoll::transport $<BUILD_INTERFACE:Boost::headers>)
cqpoll_optimise_across_files(cqpoll_stream)
