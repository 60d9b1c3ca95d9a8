// A resource scope and a supervised worker. Run it with: cqpoll mock -- example_lifetimes
#include <cqpoll/scope.h>
#include <cqpoll/transport.h>
#include <cqpoll/worker.h>

#include <csignal>
#include <cstdio>
#include <future>
#include <iostream>

int main() try {
  const cqpoll::Runtime runtime;
  const cqpoll::Transport transport(runtime);
  const auto server = transport.listen("127.0.0.1:0", [](cqpoll::Connection&, cqpoll::Message) {});
  const std::string address = server.address();

  cqpoll::Connection leaked;
  const cqpoll::Connection kept = cqpoll::with_scope([&](cqpoll::ResourceScope& scope) {
    scope.adopt(std::tmpfile(), std::fclose);  // a handle of your own
    const cqpoll::Connection probe = transport.connect(address, {});
    leaked = probe;                         // closed with the scope, yet safe to use
    return transport.connect(address, {});  // returned, so it outlives the scope
  });
  std::cout << "the leaked one says: " << leaked.send("hello").message() << '\n';

  std::promise<std::string> told;
  cqpoll::Worker worker = cqpoll::Worker::start([] { return std::raise(SIGKILL); });
  worker.on_end(runtime.background(), [&](const cqpoll::WorkerEnd& end) { told.set_value(end.description); });
  std::cout << told.get_future().get() << '\n';
  return kept.is_open() && !leaked.is_open() ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
