# The release's examples, each with the libraries that the release links it with. The release's own
# examples/CMakeLists.txt works only inside its tree. The folders lost_wakeup and outside are projects of their own,
# which the test builds as they are; outside is what builds asio_echo.cc.

# add_example(NAME LIBRARIES...)
function(add_example name)
  add_executable(example_${name} ${examples}/${name}.cc)
  target_link_libraries(example_${name} PRIVATE ${ARGN})
endfunction()

find_program(THRIFT thrift REQUIRED)
add_custom_command(OUTPUT Mirror.cpp Mirror.h DEPENDS ${examples}/echo.thrift
                   COMMAND ${THRIFT} --gen cpp:no_skeleton -out . ${examples}/echo.thrift)
add_library(echo_thrift STATIC Mirror.cpp)
target_include_directories(echo_thrift PUBLIC ${PROJECT_BINARY_DIR} ${RELEASED_SOURCE})
target_link_libraries(echo_thrift PUBLIC cqpoll::thrift)

add_example(echo cqpoll::flags)
add_example(lifetimes cqpoll::transport)
add_example(metrics cqpoll::prometheus)
add_example(one_sided cqpoll::transport)
add_example(own_cq cqpoll::verbs_source)
add_example(protobuf_echo echo_proto cqpoll::flags)
add_example(thrift_echo echo_thrift cqpoll::flags)

# A package alone cannot build own_jfc, because cqpoll::urma_source is installed only where UMDK is. URMA_SOURCE is a
# folder with that component's header and library from today's build on the mock. The mock stands in for UMDK.
add_example(own_jfc ${URMA_SOURCE}/libcqpoll_urma_source_on_mock.a cqpoll::runtime cqpoll::mock)
target_include_directories(example_own_jfc PRIVATE ${URMA_SOURCE} ${RELEASED_SOURCE}/mock_verbs/urma/include)
