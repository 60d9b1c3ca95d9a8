// What only the TCP back end meets: a socket that is full.
#include "tests/transport/peers.h"
#include "tests/transport/socket.h"

namespace cqpoll::test {
namespace {

struct NarrowSocket : testing::Test {
  NarrowSocket() {
    const int socket = Socket(listener.address()).duplicate();
    const int far_less_than_a_packet = 8192;
    EXPECT_EQ(::setsockopt(socket, SOL_SOCKET, SO_SNDBUF, &far_less_than_a_packet, sizeof(int)), 0);
    client = client_host.transport.connect({socket, ""}, at_client.handlers());
    server = at_server.opened.take();
    at_client.opened.take();
  }

  Observer at_client;
  Observer at_server;
  const Host client_host{AsGiven{{.backend = Backend::tcp}}};
  const Host server_host{AsGiven{{.backend = Backend::tcp}}};
  const Listener listener = server_host.listen(at_server);
  Connection client;
  Connection server;
};

TEST_F(NarrowSocket, WhatItDoesNotTakeAtOnceFollowsInOrderAndBeforeTheClose) {
  const auto text = [](std::uint32_t index) { return random_text(index % 2 == 0 ? 200'000 : index, index); };
  Blockade deaf(server.poller());
  for (std::uint32_t index = 0; index < 10; ++index) ASSERT_FALSE(client.send(text(index)));
  client.close();
  for (int i = 0; i < 2; ++i) client.poller().synchronize();
  deaf.release();
  for (std::uint32_t index = 0; index < 10; ++index) EXPECT_TRUE(at_server.next_text() == text(index)) << index;
  EXPECT_FALSE(at_client.closed.take());
  EXPECT_FALSE(at_server.closed.take());
}

TEST_F(NarrowSocket, PeerThatGoesWhileBytesWaitIsAnError) {
  Blockade deaf(server.poller());
  ASSERT_FALSE(client.send(random_text(1 << 20, 1)));
  for (int i = 0; i < 2; ++i) client.poller().synchronize();
  server.abort();
  deaf.release();
  EXPECT_EQ(at_client.closed.take().code(), Errc::peer_lost);
}

}  // namespace
}  // namespace cqpoll::test
