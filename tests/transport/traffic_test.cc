// What arrives, and in what order.
#include <cstring>
#include <thread>

#include "tests/transport/peers.h"

namespace cqpoll::test {
namespace {

struct Traffic : testing::TestWithParam<Waiting> {};
IN_EVERY_WAITING_MODE(Traffic);

TEST_P(Traffic, EveryAwkwardSizeComesBackWhole) {
  Observer observer;
  const Host host(GetParam());
  const Listener listener = host.echo();
  const Connection connection = host.transport.connect(listener.address(), observer.handlers());
  for (const std::size_t edge : {1U, 84U, 116U, 512U, 8180U, 8192U, 65536U, (1U << 20) - 1}) {
    for (const std::size_t size : {edge - 1, edge, edge + 1}) {
      const std::string text = random_text(size, 7);
      ASSERT_FALSE(connection.send(text));
      ASSERT_TRUE(observer.next_text() == text) << size << " bytes";
    }
  }
}

TEST_P(Traffic, BothDirectionsFullAtTheSmallestDepthsLoseNothing) {
  const TransportOptions tiny{.sq_size = 1, .rq_size = 1, .buffer_size = 128};
  Peers peers(GetParam(), tiny, tiny);
  for (std::uint32_t i = 0; i < 60; ++i) {
    ASSERT_FALSE(peers.client.send(random_text(i * 7, i)));
    ASSERT_FALSE(peers.server.send(random_text(i * 5, i)));
  }
  peers.client.close();
  for (std::uint32_t i = 0; i < 60; ++i) {
    ASSERT_EQ(peers.at_server.next_text(), random_text(i * 7, i));
    ASSERT_EQ(peers.at_client.next_text(), random_text(i * 5, i));
  }
  EXPECT_FALSE(peers.at_client.closed.take());
  EXPECT_FALSE(peers.at_server.closed.take());
}

TEST_P(Traffic, EachThreadsMessagesKeepTheirOrder) {
  Peers peers(GetParam());
  constexpr int kEach = 2000;
  const auto send_all = [&](char name) {
    for (int i = 0; i < kEach; ++i) ASSERT_FALSE(peers.client.send(name + std::to_string(i)));
  };
  const std::jthread first(send_all, 'a');
  const std::jthread second(send_all, 'b');
  peers.client.poller().post([&] { send_all('c'); });
  std::array<int, 3> next{};
  for (int i = 0; i < 3 * kEach; ++i) {
    const std::string text = peers.at_server.next_text();
    ASSERT_EQ(text.substr(1), std::to_string(next.at(static_cast<std::size_t>(text[0] - 'a'))++));
  }
  peers.client.poller().synchronize();
}

TEST_P(Traffic, ThePollersMessageDoesNotOvertakeOneSentBeforeIt) {
  Peers peers(GetParam());
  Signal inside;
  Signal first_is_sent;
  peers.client.poller().post([&] {
    inside.raise();
    first_is_sent.wait();
    peers.client.send("second");
  });
  inside.wait();
  peers.client.send("first");
  first_is_sent.raise();
  EXPECT_EQ(peers.at_server.next_text(), "first");
  EXPECT_EQ(peers.at_server.next_text(), "second");
  peers.client.poller().synchronize();
}

TEST_P(Traffic, OneConnectionsSendQueueCanBeLoweredButNotRaised) {
  Peers peers(GetParam());
  peers.client.limit_send_queue(20'000);
  peers.client.limit_send_queue(SIZE_MAX);
  Blockade sender(peers.client.poller());
  std::uint32_t taken = 0;
  while (taken < 100 && !peers.client.send(random_text(8000, taken))) ++taken;
  EXPECT_GE(taken, 1);
  EXPECT_LE(taken, 8);
  sender.release();
  peers.at_client.writable.wait();
  for (std::uint32_t i = 0; i < taken; ++i) ASSERT_TRUE(peers.at_server.next_text() == random_text(8000, i));
}

TEST_P(Traffic, EachSideKnowsTheAddressThatTheOtherSees) {
  const Peers peers(GetParam());
  EXPECT_EQ(peers.client.info().local_address, peers.server.peer_address());
  EXPECT_EQ(peers.server.info().local_address, peers.listener.address());
  EXPECT_EQ(peers.client_host.transport.allows_tcp(), path_has("tcp"));
}

TEST_P(Traffic, SlowReaderPushesBackAndTheWriterIsToldWhenToGoOn) {
  Peers peers(GetParam(), {.send_queue_bytes = 64 * 1024}, {.rq_size = 4});
  Blockade reader(peers.server.poller());
  std::uint32_t taken = 0;
  for (bool full = false; !full;) {
    ASSERT_LT(taken, 100);
    Message message(random_text(8000, taken));
    const std::error_code refusal = peers.client.send(std::move(message));
    full = refusal == Errc::would_block;
    taken += refusal ? 0 : 1;
    // NOLINTNEXTLINE(bugprone-use-after-move): a refused message stays with the caller
    EXPECT_EQ(message.size(), refusal ? 8000 : 0);
    peers.client.poller().synchronize();
  }
  reader.release();
  peers.at_client.writable.wait();
  ASSERT_FALSE(peers.client.send("more"));
  for (std::uint32_t i = 0; i < taken; ++i) ASSERT_TRUE(peers.at_server.next_text() == random_text(8000, i));
  EXPECT_EQ(peers.at_server.next_text(), "more");
}

TEST_P(Traffic, ManyConnectionsShareTheQueuesOfSeveralPollers) {
  constexpr int kConnections = 40;  // too many for a single completion queue
  Mailbox<bool> replies;
  const Host host(GetParam(), {}, 2);
  const Listener listener = host.echo();
  std::vector<Connection> connections;
  for (int i = 0; i < kConnections; ++i) {
    const std::string text = random_text(20'000, static_cast<std::uint32_t>(i));
    const auto check = [&replies, text](Connection&, const Message& reply) { replies.put(reply.to_string() == text); };
    connections.push_back(host.transport.start_connect(listener.address(), {.on_message = check}));
    ASSERT_FALSE(connections.back().send(text));
  }
  for (int i = 0; i < kConnections; ++i) EXPECT_TRUE(replies.take());
}

TEST_P(Traffic, PausedReaderTakesOnlyWhatItHadGrantedAndLosesNothing) {
  Peers peers(GetParam(), {.send_queue_bytes = 64 * 1024}, {.rq_size = 16});
  peers.server.pause();
  peers.server.poller().synchronize();
  std::uint32_t taken = 0;
  for (int refusals = 0; refusals < 20 && taken < 512; peers.client.poller().synchronize()) {
    peers.client.send(random_text(8000, taken)) ? static_cast<void>(++refusals) : static_cast<void>(++taken);
    peers.server.poller().synchronize();
  }
  EXPECT_LT(taken, 50);
  peers.server.resume();
  for (std::uint32_t i = 0; i < taken; ++i) ASSERT_TRUE(peers.at_server.next_text() == random_text(8000, i));
}

TEST_P(Traffic, AllToAllForAHundredWindowsFinishes) {
  constexpr int kEach = 400;
  Signal arrived;
  std::deque<Host> hosts;
  std::vector<Listener> listeners;
  std::vector<Connection> connections;
  while (hosts.size() < 4)
    listeners.push_back(hosts.emplace_back(GetParam(), TransportOptions{.rq_size = 4, .buffer_size = 256}).echo());
  for (const Host& host : hosts) {
    for (const Listener& listener : listeners) {
      const auto count = [&arrived, left = kEach](Connection&, const Message&) mutable {
        --left == 0 ? arrived.raise() : void();
      };
      connections.push_back(host.transport.start_connect(listener.address(), {.on_message = count}));
      for (int i = 0; i < kEach; ++i) ASSERT_FALSE(connections.back().send(std::string(200, 'x')));
    }
  }
  for (std::size_t i = 0; i < connections.size(); ++i) arrived.wait();
}

TEST(Messages, OneOfManyPiecesAndFarBeyondThePoolArrivesWhole) {
  const std::size_t pieces = is_exhaustive() ? 1 << 20 : 1 << 13;  // 1 GiB, or 8 MiB
  const Message piece(random_text(1024, 1));
  Message message;
  for (std::size_t i = 0; i < pieces; ++i) message.append(piece);
  Peers peers(Waiting::adaptive);
  ASSERT_FALSE(peers.client.send(std::move(message)));
  const Message arrived = peers.at_server.messages.take();
  ASSERT_EQ(arrived.size(), pieces * 1024);
  const std::string expected = piece.to_string() + piece.to_string();
  for (std::size_t index = 0, offset = 0; index < arrived.piece_count(); ++index) {
    for (std::span bytes = arrived.piece(index); !bytes.empty();) {
      const std::size_t length = std::min<std::size_t>(bytes.size(), 1024);
      ASSERT_EQ(std::memcmp(bytes.data(), &expected[offset % 1024], length), 0) << offset;
      offset += length;
      bytes = bytes.subspan(length);
    }
  }
}

TEST(Messages, OneSentBeforeThePeersLimitWasKnownEndsTheConnectionWithThatCause) {
  Observer observer;
  const Host server(Waiting::event, {.max_message_size = 1000});
  const Host client(Waiting::event);
  const Listener listener = server.echo();
  Blockade unanswered(server.runtime.background());
  const Connection connection = client.transport.start_connect(listener.address(), observer.handlers());
  ASSERT_FALSE(connection.send(std::string(1001, 'x')));
  unanswered.release();
  EXPECT_EQ(observer.closed.take().code(), Errc::message_too_large);
}

TEST(Messages, WaitingOnesCanBeCancelledAndTheRestArriveWhole) {
  Peers peers(Waiting::event);
  Mailbox<std::size_t> dropped;
  Blockade reader(peers.server.poller());
  for (std::uint32_t i = 0; i < 10; ++i) ASSERT_FALSE(peers.client.send(random_text(300'000, i)));
  peers.client.poller().synchronize();
  peers.client.poller().synchronize();
  peers.client.cancel_waiting([&](std::size_t count) { dropped.put(count); });
  const std::size_t begun = 10 - dropped.take();
  EXPECT_LE(begun, 1);
  peers.client.send("next");
  reader.release();
  for (std::uint32_t i = 0; i < begun; ++i) EXPECT_TRUE(peers.at_server.next_text() == random_text(300'000, i));
  EXPECT_EQ(peers.at_server.next_text(), "next");
}

TEST(Messages, TheSmallerOfTheTwoSizeLimitsHolds) {
  Peers peers(Waiting::event, {}, {.max_message_size = 1000});
  EXPECT_EQ(peers.client.send(std::string(1001, 'x')), Errc::message_too_large);
  EXPECT_FALSE(peers.client.send(std::string(1000, 'x')));
  EXPECT_EQ(peers.at_server.messages.take().size(), 1000);
}

TEST(Messages, KeptMessagesAreNotOverwrittenAndOutliveTheRuntime) {
  std::vector<Message> kept;
  {
    Peers peers(Waiting::adaptive, {}, {.rq_size = 4, .buffer_size = 1024});
    for (std::uint32_t i = 0; i < 400; ++i) ASSERT_FALSE(peers.client.send(random_text(900, i)));
    while (kept.size() < 400) kept.push_back(peers.at_server.messages.take());
  }
  for (std::uint32_t i = 0; i < 400; ++i) ASSERT_TRUE(kept[i].to_string() == random_text(900, i));
}

// When one TCP link carries all the traffic, the poller reads its socket without asking epoll. The poller must still
// notice a message on another link.
TEST_P(Traffic, QuietConnectionIsHeardAfterAnotherHasHadAllTheTraffic) {
  Observer at_busy;
  Observer at_quiet;
  const Host server(GetParam());
  const Host client(GetParam());
  const Listener listener = server.echo();
  const Connection busy = client.transport.connect(listener.address(), at_busy.handlers());
  const Connection quiet = client.transport.connect(listener.address(), at_quiet.handlers());
  for (const std::size_t size : {1U, 8U << 20, 1U}) {
    for (int i = 0; i < 100; ++i) {
      busy.send("ping");
      ASSERT_EQ(at_busy.next_text(), "ping");
    }
    if (size == 1) quiet.send("x");
    ASSERT_TRUE(size != 1 || at_quiet.next_text() == "x");
    busy.send(std::string(size, 'y'));
    ASSERT_EQ(at_busy.messages.take().size(), size);
  }
}

}  // namespace
}  // namespace cqpoll::test
