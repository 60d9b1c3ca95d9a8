// A protobuf service and its client. Run it with: cqpoll mock -- example_protobuf_echo
#include <cqpoll/flags.h>
#include <cqpoll/protobuf.h>
#include <gflags/gflags.h>

#include <iostream>

#include "examples/echo_service.h"

int main(int argc, char** argv) try {
  gflags::ParseCommandLineFlags(&argc, &argv, true);
  const cqpoll::Runtime runtime(cqpoll::options_from_flags());
  const cqpoll::Transport transport(runtime, cqpoll::transport_options_from_flags());

  example::EchoService service;
  const cqpoll::rpc::Server server(transport, "127.0.0.1:0", {&service}, cqpoll::rpc::kInline);

  cqpoll::rpc::Channel channel(transport, server.address(), {.timeout = std::chrono::seconds(10)});
  cqpoll::rpc::Controller controller;
  example::Text request;
  example::Text response;
  request.set_text("hello");
  example::Echoing::Stub(&channel).Echo(&controller, &request, &response, nullptr);  // with no `done`, it waits
  if (controller.Failed()) throw controller.error();

  std::cout << response.text() << '\n';
  return response.text() == "hello" ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
