# A project of its own. It takes cqpoll from an installed package or, with -DCQPOLL_URL=..., from git.
cmake_minimum_required(VERSION 3.22)
project(outside CXX)

if(CQPOLL_URL)
  include(FetchContent)
  FetchContent_Declare(cqpoll GIT_REPOSITORY ${CQPOLL_URL} GIT_TAG main)
  FetchContent_MakeAvailable(cqpoll)
else()
  find_package(cqpoll 0.1 REQUIRED COMPONENTS flags asio)
endif()

add_executable(echo ../asio_echo.cc)
target_link_libraries(echo PRIVATE cqpoll::asio cqpoll::flags)

enable_testing()
cqpoll_add_mock_test(NAME verbs OPTIONS --strict COMMAND echo --urma_backend=verbs)
cqpoll_add_mock_test(NAME urma OPTIONS --strict COMMAND echo --urma_backend=urma --driven --urma_use_polling)
