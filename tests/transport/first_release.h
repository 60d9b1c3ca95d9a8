#pragma once

#include <sys/socket.h>

#include <array>

#include "tests/transport/peers.h"
#include "tests/transport/wire.h"

namespace cqpoll::test {

// Connects so that neither side knows of the other's streams, batches or rails: the server does not get to see those
// features in the client's hello. tools/test-compatibility.sh runs the release itself.
inline Connection connect_without_bulk(const Host& client, const Listener& listener, Handlers handlers,
                                       const std::function<void(const Connection&)>& before_open = {}) {
  std::array<int, 2> sockets{};
  EXPECT_EQ(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets.data()), 0);
  Connection connection = client.transport.start_connect(OpenSocket{sockets[0], {}}, std::move(handlers));
  if (before_open) before_open(connection);
  std::string greeting(8192, ' ');
  greeting.resize(static_cast<std::size_t>(::recv(sockets[1], greeting.data(), greeting.size(), 0)));
  greeting.replace(greeting.rfind(field(7, wire(std::uint64_t{3}))), 12, field(7, wire(std::uint64_t{1})));
  listener.adopt({sockets[1], greeting});
  return connection;
}

}  // namespace cqpoll::test
