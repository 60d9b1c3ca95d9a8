// A client that reads a server's memory. Run it with: cqpoll mock -- example_one_sided
#include <cqpoll/transport.h>

#include <future>
#include <iostream>

int main() try {
  const cqpoll::Runtime runtime;
  const cqpoll::Transport transport(runtime);
  std::string table = "what the server has";
  std::string copy(table.size(), ' ');
  std::promise<cqpoll::Error> outcome;

  const cqpoll::Exposure exposure = transport.expose(std::as_writable_bytes(std::span(table)), cqpoll::Access::read);
  const auto server =
      transport.listen("127.0.0.1:0", [](cqpoll::Connection&, cqpoll::Message) {}, {.data = exposure.key()});

  const cqpoll::Connection client = transport.connect(server.address(), {});
  const auto into = std::as_writable_bytes(std::span(copy));
  const cqpoll::Memory memory = transport.register_memory(into);
  const auto done = [&](const cqpoll::Error& error) { outcome.set_value(error); };
  if (const auto refusal = client.read(client.info().peer_data, 0, memory, into, done))
    throw std::system_error(refusal);

  if (const cqpoll::Error error = outcome.get_future().get()) throw cqpoll::Error(error);
  std::cout << copy << ", over " << client.info().backend << '\n';
  return copy == table ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
