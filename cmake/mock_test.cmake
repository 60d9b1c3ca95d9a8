# cqpoll_add_mock_test(NAME name [OPTIONS options of `cqpoll mock`...] COMMAND target-or-program [arguments...])
#
# As add_test(), on a private mock fabric.
function(cqpoll_add_mock_test)
  cmake_parse_arguments(PARSE_ARGV 0 test "" "NAME" "OPTIONS;COMMAND")
  if(NOT DEFINED test_NAME OR NOT DEFINED test_COMMAND OR DEFINED test_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "Use it as cqpoll_add_mock_test(NAME name [OPTIONS options...] COMMAND program [arguments...])")
  endif()
  list(POP_FRONT test_COMMAND program)
  if(TARGET ${program})
    set(program $<TARGET_FILE:${program}>)
  endif()
  add_test(NAME ${test_NAME} COMMAND $<TARGET_FILE:cqpoll::command> mock ${test_OPTIONS} -- ${program} ${test_COMMAND})
endfunction()
