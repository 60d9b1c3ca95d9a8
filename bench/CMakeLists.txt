cqpoll_add_program(raw_verbs_echo SOURCES raw_verbs_echo.cc LIBRARIES cqpoll::transport PkgConfig::verbs)
cqpoll_add_program(echo_one_thread SOURCES echo_one_thread.cc LIBRARIES cqpoll::transport)
cqpoll_add_program(idle_connections SOURCES idle_connections.cc LIBRARIES cqpoll::transport)
