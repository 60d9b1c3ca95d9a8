// Orderings that a test gets by driving both sides' pollers itself.
#include "tests/support/on_mock.h"

namespace cqpoll::test {
namespace {

struct DrivenHost {
  // Some completion queues are polled only every few turns.
  void turn_until_idle() {
    for (int idle = 0; idle < 50;) idle = poller.poll_once() == 0 ? idle + 1 : 0;
  }

  Observer heard;
  Runtime runtime{RuntimeOptions{{group_options(Waiting::event)}}};
  Poller poller;
  // No timer fires, and a few connections fill a completion queue.
  Transport transport{
      runtime, {poller.handle()}, on_path_under_test({.sq_size = 4000, .peer_timeout = std::chrono::hours(24)})};
};

struct Turns : OnMock {
  struct Ends {
    Connection near;
    Connection far;
  };

  void settle() {
    for (DrivenHost* host : {&server, &client, &server, &client}) host->turn_until_idle();
  }

  Ends connect() {
    const Connection near = client.transport.start_connect(listener.address(), client.heard.handlers());
    EXPECT_TRUE(comes_true([this] {
      settle();
      return !client.heard.opened.empty() && !server.heard.opened.empty();
    }));
    return {client.heard.opened.take(), server.heard.opened.take()};
  }

  DrivenHost server;
  DrivenHost client;
  Listener listener = server.transport.listen(kAnyPort, [this](Connection&) { return server.heard.handlers(); });
};

TEST_F(Turns, StreamLetsAnotherConnectionGoFirstAfterAShortShare) {
  const Ends stream = connect();
  const Ends calls = connect();
  for (int round = 0; round < 3; ++round) {  // the window grows meanwhile
    stream.near.send(std::string(4 << 20, 'x'));
    while (server.heard.messages.empty()) settle();
    server.heard.messages.take();
  }
  stream.near.send(std::string(4 << 20, 'x'));
  for (int turn = 0; turn < 20; ++turn) {
    calls.near.send("call");
    do {
      client.poller.poll_once();
      const std::uint64_t before = server.poller.handle().stats().completions;
      server.turn_until_idle();
      // The stream has been alone until the first call, and so may post a whole batch of 16 packets.
      EXPECT_LE(server.poller.handle().stats().completions - before, turn == 0 ? 18U : 6U);
    } while (server.heard.messages.empty());
    EXPECT_EQ(server.heard.next_text(), "call");
  }
}

TEST_F(Turns, MessageOnAnyCompletionQueueKeepsThePollerAwake) {
  const std::vector all{connect(), connect(), connect(), connect(), connect()};
  ASSERT_GT(fabric.live().cqs, 4U);
  for (const Ends& busiest : all) {
    for (const Ends& late : all) {
      busiest.far.send("first");
      settle();
      late.far.send("late");
      server.turn_until_idle();
      ASSERT_FALSE(client.poller.prepare_to_sleep());
      settle();
      ASSERT_EQ(client.heard.next_text(), "first");
      ASSERT_EQ(client.heard.next_text(), "late");
    }
  }
}

TEST_F(Turns, HangUpThatOvertakesTheLastPacketIsStillAGracefulClose) {
  const Ends ends = connect();
  ends.near.send(random_text(1 << 20, 1));
  ends.near.close();
  ASSERT_TRUE(comes_true([this] {
    if (server.heard.messages.empty()) server.turn_until_idle();
    client.turn_until_idle();
    return !client.heard.closed.empty();
  }));
  ASSERT_TRUE(server.heard.closed.empty());
  for (const DrivenHost* host : {&client, &server, &server}) host->runtime.background().synchronize();

  EXPECT_TRUE(comes_true([this] {
    server.turn_until_idle();
    return !server.heard.closed.empty();
  }));
  EXPECT_TRUE(server.heard.next_text() == random_text(1 << 20, 1));
  EXPECT_FALSE(server.heard.closed.take());
  EXPECT_FALSE(client.heard.closed.take());
}

TEST_F(Turns, WaitingToConnectOnThePollersOwnThreadEndsWithTheRemedy) {
  const auto connect = [this] {
    return client.transport.connect(listener.address(), {}, {.timeout = std::chrono::milliseconds(1)});
  };
  EXPECT_TRUE(says(error_of(connect), Errc::timed_out, "start_connect"));
}

}  // namespace
}  // namespace cqpoll::test
