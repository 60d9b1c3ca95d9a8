cqpoll_add_program(example_echo SOURCES echo.cc LIBRARIES cqpoll::flags)
cqpoll_add_program(example_own_cq SOURCES own_cq.cc LIBRARIES cqpoll::verbs_source)
