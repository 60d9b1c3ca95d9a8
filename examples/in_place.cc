// A server that reads a client's bytes where the client wrote them. It needs no device and no mock.
#include <cqpoll/transport.h>

#include <algorithm>
#include <future>
#include <iostream>

int main() try {
  constexpr std::size_t kSize = 1 << 20;
  std::promise<std::ptrdiff_t> counted;
  const cqpoll::Runtime runtime;
  const cqpoll::Transport transport(runtime, {.backend = cqpoll::Backend::shm, .shm = {.in_place_bytes = 8 << 20}});
  const auto server = transport.listen("127.0.0.1:0", [&](cqpoll::Connection&, const cqpoll::Message& message) {
    std::ptrdiff_t ones = 0;
    for (std::size_t i = 0; i < message.piece_count(); ++i) ones += std::ranges::count(message.piece(i), std::byte{1});
    counted.set_value(ones);
  });

  const cqpoll::Connection client = transport.connect(server.address(), {});
  cqpoll::Message message;
  while (message.size() < kSize) std::ranges::fill(client.extend(message, kSize - message.size()), std::byte{1});
  if (const auto refusal = client.send(std::move(message))) throw std::system_error(refusal);

  const std::ptrdiff_t ones = counted.get_future().get();
  std::cout << "the server has read " << ones << " bytes, over " << client.info().backend << '\n';
  return ones == kSize ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
