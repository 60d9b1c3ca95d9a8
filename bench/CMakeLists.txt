cqpoll_add_program(raw_verbs_echo SOURCES raw_verbs_echo.cc LIBRARIES cqpoll::transport PkgConfig::verbs)
