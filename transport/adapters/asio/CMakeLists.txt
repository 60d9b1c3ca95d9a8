cqpoll_add_library(asio actions.cc batch.cc blocking.cc context_poller.cc context_service.cc driver.cc io_objects.cc pending_operations.cc)
target_link_libraries(cqpoll_asio PUBLIC cqpoll::transport Boost::headers PRIVATE cqpoll::stream)
cqpoll_optimise_across_files(cqpoll_asio)
if(CQPOLL_SANITIZE MATCHES thread AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  target_compile_options(cqpoll_asio PUBLIC -Wno-tsan) # GCC warns that the sanitizer cannot see Asio's fences
endif()
