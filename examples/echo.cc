// An echo server and its client. Run it with: cqpoll mock -- example_echo
#include <cqpoll/flags.h>
#include <gflags/gflags.h>

#include <future>
#include <iostream>

#include "echo_handlers.h"

int main(int argc, char** argv) try {
  gflags::ParseCommandLineFlags(&argc, &argv, true);
  cqpoll::Runtime runtime(cqpoll::options_from_flags());  // --urma_use_polling, --urma_poller_num, ...
  cqpoll::Transport transport(runtime, cqpoll::transport_options_from_flags());
  auto server = transport.listen("127.0.0.1:0", echo_handlers);

  std::promise<std::string> outcome;
  std::string reply;
  const auto on_message = [&](cqpoll::Connection& peer, const cqpoll::Message& message) {
    reply = message.to_string();
    peer.close();
  };
  const auto on_close = [&](cqpoll::Connection&, const cqpoll::Error& error) {
    outcome.set_value(error ? error.what() : reply);
  };
  auto client = transport.connect(server.address(), {.on_message = on_message, .on_close = on_close});
  if (const std::error_code refusal = client.send("hello")) throw std::system_error(refusal);

  const std::string text = outcome.get_future().get();
  std::cout << text << '\n';
  return text == "hello" ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
