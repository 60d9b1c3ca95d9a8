// A Thrift service and its client. Run it with: cqpoll mock -- example_thrift_echo
#include <cqpoll/flags.h>
#include <cqpoll/thrift.h>
#include <gflags/gflags.h>

#include <iostream>
#include <thread>

#include "examples/mirror_handler.h"

int main(int argc, char** argv) try {
  gflags::ParseCommandLineFlags(&argc, &argv, true);
  const cqpoll::Runtime runtime(cqpoll::options_from_flags());
  const cqpoll::Transport transport(runtime, cqpoll::transport_options_from_flags());

  auto listener = std::make_shared<cqpoll::thrift::ServerSocket>(transport, "127.0.0.1:0");  // was: TServerSocket
  listener->listen();
  auto socket = std::make_shared<cqpoll::thrift::Socket>(transport, listener->address());  // was: TSocket
  socket->open();

  auto server = example::make_server(listener);
  std::thread serving([&] { server.serve(); });
  std::string reflection;
  example::make_client(socket).reflect(reflection, "hello");
  server.stop();
  serving.join();

  std::cout << reflection << '\n';
  return reflection == "hello" ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
