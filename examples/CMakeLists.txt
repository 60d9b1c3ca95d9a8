add_link_options(-fno-lto) # for a shorter build

cqpoll_add_program(example_echo SOURCES echo.cc LIBRARIES cqpoll::flags)
cqpoll_add_program(example_lifetimes SOURCES lifetimes.cc LIBRARIES cqpoll::transport)
cqpoll_add_program(example_one_sided SOURCES one_sided.cc LIBRARIES cqpoll::transport)
cqpoll_add_program(example_own_cq SOURCES own_cq.cc LIBRARIES cqpoll::verbs_source)
cqpoll_add_program(example_own_jfc SOURCES own_jfc.cc LIBRARIES cqpoll::urma_source_on_mock)

if(GTest_FOUND)
  add_subdirectory(lost_wakeup)
  cqpoll_configure(lost_wakeup)
  cqpoll_configure(lost_wakeup_test)
endif()
