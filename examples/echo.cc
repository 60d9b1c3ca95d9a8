// An echo server and its client. Run it with: cqpoll mock -- example_echo
#include <cqpoll/flags.h>
#include <gflags/gflags.h>

#include <future>
#include <iostream>

int main(int argc, char** argv) try {
  gflags::ParseCommandLineFlags(&argc, &argv, true);
  cqpoll::Runtime runtime(cqpoll::options_from_flags());  // --urma_use_polling, --urma_poller_num, ...
  cqpoll::Transport transport(runtime, cqpoll::transport_options_from_flags());

  auto server = transport.listen("127.0.0.1:0", [](cqpoll::Connection& peer, cqpoll::Message request) {
    peer.send(std::move(request));  // on the poller
  });

  std::promise<std::string> outcome;
  std::string reply;
  auto client = transport.connect(server.address(), {.on_message =
                                                         [&](cqpoll::Connection& peer, const cqpoll::Message& message) {
                                                           reply = message.to_string();
                                                           peer.close();
                                                         },
                                                     .on_close =
                                                         [&](cqpoll::Connection&, const cqpoll::Error& error) {
                                                           outcome.set_value(error ? error.what() : reply);
                                                         }});
  client.send("hello");

  const std::string text = outcome.get_future().get();
  std::cout << text << '\n';
  return text == "hello" ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
