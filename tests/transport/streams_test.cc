// Streams: each has its own order, and small messages pass large ones.
#include <map>
#include <unordered_set>

#include "tests/transport/first_release.h"

namespace cqpoll::test {
namespace {

struct Streams : testing::TestWithParam<Waiting> {
  struct Arrival {
    unsigned stream;
    std::string text;
  };

  Listener listen(const Host& server) {
    return server.transport.listen(kAnyPort, [this](Connection& peer, const Message& message) {
      arrivals.put({peer.stream_of_message(), message.to_string()});
    });
  }

  Mailbox<Arrival> arrivals;
  Observer observer;
};
IN_EVERY_WAITING_MODE(Streams);

TEST_P(Streams, SmallMessagePassesALargeOneOnlyOnAnotherStream) {
  const Host host(GetParam());
  const Listener listener = listen(host);
  const Connection client = host.transport.connect(listener.address(), observer.handlers());
  const std::string large = random_text(3 << 20, 1);
  Blockade together(client.poller());
  ASSERT_FALSE(client.send(large));
  ASSERT_FALSE(client.send("behind"));
  ASSERT_FALSE(client.send_on(7, Message("beside")));
  EXPECT_GT(client.queued_bytes(), large.size());
  EXPECT_EQ(client.send_on(Connection::kStreams, Message("nowhere")), Errc::invalid_option);
  client.close();
  together.release();
  for (const auto& [stream, text] : {Arrival{7, "beside"}, {0, large}, {0, "behind"}}) {
    const Arrival arrival = arrivals.take();
    EXPECT_TRUE(arrival.stream == stream && arrival.text == text) << arrival.text.size() << " on " << arrival.stream;
  }
  EXPECT_FALSE(observer.closed.take());
}

// The server takes nothing for a while, so the client would use up all its credits on the long queue.
TEST_P(Streams, SmallMessageFindsOnlyAWindowOfPacketsAheadOfIt) {
  constexpr std::size_t kLargestPacket = 64 << 10;
  const Host server(GetParam());
  const Host host(GetParam(), {.peer_timeout = std::chrono::seconds(100), .stream_window = 2});
  const Listener listener = listen(server);
  const Connection client = host.transport.connect(listener.address(), observer.handlers());
  ASSERT_FALSE(client.send(std::string(3 << 20, 'x')));  // widens the credit window
  arrivals.take();
  ASSERT_FALSE(client.send_on(1, Message("first")));
  EXPECT_EQ(arrivals.take().text, "first");
  Blockade stuck(server.runtime.group().pollers()[0]);
  Blockade together(client.poller());
  for (int count = 0; count < 300; ++count) ASSERT_FALSE(client.send(std::string(4000, 'x')));
  together.release();
  for (int turn = 0; turn < 100; ++turn) client.poller().synchronize();
  ASSERT_FALSE(client.send_on(1, Message("second")));
  client.poller().synchronize();
  stuck.release();
  std::size_t ahead = 0;
  for (Arrival arrival = arrivals.take(); arrival.stream == 0; arrival = arrivals.take()) ahead += arrival.text.size();
  EXPECT_LE(ahead, 2 * kLargestPacket);
}

// The receiver has room for only one message of the largest size, so the large ones have to take turns.
TEST_P(Streams, EachKeepsItsOrderWithinTheReceiversLimits) {
  constexpr std::size_t kLargest = 700'000;
  const Host server(GetParam(), {.max_message_size = kLargest, .reassembly_bytes = kLargest});
  const Host host(GetParam(), {.send_queue_bytes = 1 << 30, .stream_window = 2});
  const Listener listener = listen(server);
  const std::string noise = random_text(kLargest, 1);
  const Connection client = host.transport.start_connect(listener.address(), observer.handlers());
  std::map<unsigned, std::deque<std::size_t>> sizes;
  std::minstd_rand random(static_cast<unsigned>(GetParam()) + 1);
  for (int count = 0; count < 120; ++count) {
    const auto stream = static_cast<unsigned>(random() % Connection::kStreams);
    const std::size_t size = sizes[stream].emplace_back(random() % (count % 6 == 0   ? kLargest
                                                                    : count % 2 == 0 ? 20'000
                                                                                     : 100));
    ASSERT_FALSE(client.send_on(stream, Message(std::string_view(noise).substr(kLargest - size))));
  }
  client.close();
  for (int count = 0; count < 120; ++count) {
    const auto [stream, text] = arrivals.take();
    ASSERT_TRUE(!sizes[stream].empty() && text == noise.substr(kLargest - sizes[stream].front()))
        << "on stream " << stream;
    sizes[stream].pop_front();
  }
  EXPECT_FALSE(observer.closed.take());
}

TEST_P(Streams, CancellingDropsWhatWaitsOnEach) {
  Peers peers(GetParam());
  Mailbox<std::size_t> dropped;
  Blockade together(peers.client.poller());
  for (const unsigned stream : {0U, 1U, 2U})
    ASSERT_FALSE(peers.client.send_on(stream, Message(random_text(300'000, 1))));
  peers.client.cancel_waiting([&](std::size_t count) { dropped.put(count); });
  together.release();
  EXPECT_EQ(dropped.take(), 3);
  peers.client.send_on(1, Message("kept"));
  EXPECT_EQ(peers.at_server.next_text(), "kept");
}

TEST_P(Streams, PeerWithoutThemGetsAllOnStream0) {
  if (path_has("shm")) GTEST_SKIP() << "the first release has no shm";
  const Host host(GetParam());
  const Listener listener = listen(host);
  const Connection client = connect_without_bulk(host, listener, observer.handlers(),
                                                 [](const Connection& early) { early.send_on(2, Message("early")); });
  observer.opened.take();
  client.send_on(2, Message("late"));
  for (const char* text : {"early", "late"}) {
    const Arrival arrival = arrivals.take();
    EXPECT_TRUE(arrival.stream == 0 && arrival.text == text) << arrival.text;
  }
}

TEST(Connections, HandlesOfOneConnectionAreEqualAndHashAlike) {
  const Peers peers(Waiting::event);
  const std::unordered_set<Connection> set{peers.client, peers.server, Connection(peers.client), {}, {}};
  EXPECT_EQ(set.size(), 3);
  EXPECT_TRUE(set.contains(peers.server) && peers.client != peers.server);
}

}  // namespace
}  // namespace cqpoll::test
