# The command, and the mock with its control API. The command finds the mock from its own place, so the folders are
# fixed and the tree may be moved.
install(TARGETS cqpoll RUNTIME DESTINATION bin)
install(TARGETS cqpoll_mock EXPORT cqpoll LIBRARY DESTINATION ${CQPOLL_MOCK_DIRECTORY})
install(TARGETS cqpoll_urma_on_mock LIBRARY DESTINATION ${CQPOLL_MOCK_DIRECTORY})
if(TARGET cqpoll_urma)
  install(TARGETS cqpoll_urma LIBRARY DESTINATION lib)
endif()
install(TARGETS cqpoll_mock_control EXPORT cqpoll ARCHIVE DESTINATION lib INCLUDES DESTINATION include)
install(DIRECTORY mock_verbs/include/ DESTINATION include)
install(EXPORT cqpoll NAMESPACE cqpoll:: FILE cqpoll-config.cmake DESTINATION lib/cmake/cqpoll)
