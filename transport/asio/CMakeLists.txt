cqpoll_add_library(asio actions.cc drive.cc io_objects.cc service.cc waitlist.cc)
target_link_libraries(cqpoll_asio PUBLIC cqpoll::transport Boost::headers PRIVATE cqpoll::stream)
cqpoll_optimise_across_files(cqpoll_asio)
