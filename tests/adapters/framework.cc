// framework NAME serve|call ADDRESS. A client makes a call for each line that it reads, and says how that went.
#include "tests/adapters/framework.h"

#include <gflags/gflags.h>
#include <unistd.h>

#include <iostream>
#include <map>

#include "cqpoll/flags.h"
#include "cqpoll/protobuf.h"
#include "cqpoll/thrift.h"
#include "examples/echo_service.h"
#include "examples/mirror_handler.h"

namespace cqpoll::test {

void announce(const std::string& address) { std::cout << address << std::endl; }

namespace {

void serve_protobuf(const Transport& transport, const std::string& address) {
  example::EchoService service;
  const rpc::Server server(transport, address, {&service}, rpc::kInline);
  announce(server.address());
  for (;;) ::pause();
}

Framework::Call protobuf_client(const Transport& transport, const std::string& address) {
  return [channel = std::make_shared<rpc::Channel>(transport, address)](const std::string& text) {
    rpc::Controller controller;
    example::Text request;
    example::Text response;
    request.set_text(text);
    example::Echoing::Stub(channel.get()).Echo(&controller, &request, &response, nullptr);
    if (controller.Failed()) throw controller.error();
    return response.text();
  };
}

void serve_thrift(const Transport& transport, const std::string& address) {
  const auto listener = std::make_shared<thrift::ServerSocket>(transport, address);
  listener->listen();
  announce(listener->address());
  example::make_server(listener).serve();
}

Framework::Call thrift_client(const Transport& transport, const std::string& address) {
  return [socket = std::make_shared<thrift::Socket>(transport, address)](const std::string& text) {
    try {
      std::string reflection;
      socket->open();
      example::make_client(socket).reflect(reflection, text);
      return reflection;
    } catch (const apache::thrift::TException&) {
      socket->close();
      throw;
    }
  };
}

void make_calls(const Framework::Call& call) {
  for (std::size_t size = 0; std::cin >> size;) {
    std::string text(size, ' ');
    for (std::size_t index = 0; index < size; ++index) text[index] = static_cast<char>('a' + index % 23);
    try {
      std::cout << (call(text) == text ? "same" : "different") << std::endl;
    } catch (const std::exception& error) {
      std::cout << "failed: " << error.what() << std::endl;
    }
  }
}

}  // namespace
}  // namespace cqpoll::test

int main(int argc, char** argv) try {
  using namespace cqpoll::test;
  gflags::ParseCommandLineFlags(&argc, &argv, true);
  if (argc != 4) throw std::runtime_error("usage: framework NAME serve|call ADDRESS");
  const std::map<std::string, Framework> frameworks{{"http", http_framework()},
                                                    {"websocket", websocket_framework()},
                                                    {"ssl", ssl_framework()},
                                                    {"protobuf", {serve_protobuf, protobuf_client}},
                                                    {"thrift", {serve_thrift, thrift_client}}};
  const Framework& framework = frameworks.at(argv[1]);
  const cqpoll::Runtime runtime(cqpoll::options_from_flags());
  const cqpoll::Transport transport(runtime, cqpoll::transport_options_from_flags());
  std::string_view(argv[2]) == "serve" ? framework.serve(transport, argv[3])
                                       : make_calls(framework.make_client(transport, argv[3]));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
