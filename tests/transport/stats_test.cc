#include "tests/transport/peers.h"

namespace cqpoll::test {
namespace {

TEST(Stats, CountBytesAndKeepThemAfterTheEnd) {
  Peers peers(Waiting::event);
  peers.client.send("12345");
  peers.client.send(random_text(100'000, 1));
  peers.at_server.next_text();
  peers.at_server.next_text();
  const TransportStats open = peers.server_host.transport.stats();
  ASSERT_EQ(open.connections.size(), 1U);
  EXPECT_EQ(open.connections[0].backend, peers.server.info().backend);
  EXPECT_EQ(open.connections[0].id, peers.server.stats().id);
  EXPECT_EQ(open.connections[0].traffic.bytes_received, 100'005U);
  EXPECT_EQ(peers.client.stats().traffic.bytes_sent, 100'005U);
  EXPECT_FALSE(peers.server.stats().first_error);
  EXPECT_GT(open.pool.limit, 0U);

  peers.server.abort();
  peers.at_server.closed.take();
  const TransportStats ended = peers.server_host.transport.stats();
  EXPECT_TRUE(ended.connections.empty());
  EXPECT_EQ(ended.traffic.bytes_received, 100'005U);
  EXPECT_EQ(ended.failures, (std::map<std::string, std::uint64_t>{{make_error_code(Errc::aborted).message(), 1}}));
  EXPECT_EQ(peers.server.stats().first_error.code(), Errc::aborted);
}

TEST(Stats, ShowAWaitForCreditOnce) {
  Peers peers(Waiting::event);
  peers.client.send("first");
  peers.at_server.next_text();
  peers.server.pause();
  peers.server.poller().synchronize();
  const std::uint64_t before = peers.client.stats().traffic.credit_waits;
  peers.client.send(random_text(4 << 20, 1));
  ASSERT_TRUE(comes_true([&] { return peers.client.stats().traffic.credit_waits > before; }));
  for (int i = 0; i < 20; ++i) {
    peers.client.send("more");
    peers.client.poller().synchronize();
  }
  EXPECT_LE(peers.client.stats().traffic.credit_waits, before + 2);  // a grant may have been on its way
}

TEST(Stats, CanBeReadWhileThePollerIsStuck) {
  Peers peers(Waiting::event);
  const Blockade blockade(peers.client.poller());
  EXPECT_EQ(peers.client_host.transport.stats().connections.size(), 1U);
}

TEST(Stats, CountFallbacksByReason) {
  const Host server(AsGiven{{.backend = Backend::tcp}});
  const Host client(AsGiven{});
  const Listener listener = server.echo();
  for (int i = 0; i < 2; ++i) ASSERT_TRUE(echoes(client, listener.address(), 1));
  const auto fallbacks = client.transport.stats().fallbacks;
  ASSERT_EQ(fallbacks.size(), 1U);
  EXPECT_EQ(fallbacks.begin()->second, 2U);
  EXPECT_TRUE(server.transport.stats().fallbacks.empty());
}

}  // namespace
}  // namespace cqpoll::test
