// Small messages travel in bundles, which must change neither their order nor what can be cancelled.
#include <mutex>

#include "tests/transport/peers.h"

namespace cqpoll::test {
namespace {

std::string numbered(std::size_t number, std::size_t size) {
  std::string text = std::to_string(number);
  text.resize(std::max(size, text.size()), '.');
  return text;
}

struct Bundles : testing::TestWithParam<Waiting> {};
IN_EVERY_WAITING_MODE(Bundles);

// The threads and the poller take turns under a lock, so the order of all their messages is known.
TEST_P(Bundles, KeepTheOrderOfThreadsThatTakeTurns) {
  constexpr std::size_t kMessages = 20'000;
  const auto text_of = [](std::size_t number) { return numbered(number, number % 97 == 0 ? 9000 : number % 70); };
  Peers peers(GetParam());
  std::mutex turn;
  std::size_t next = 0;
  const auto send_one = [&] {
    const std::lock_guard lock(turn);
    if (next == kMessages) return false;
    EXPECT_FALSE(peers.client.send_beyond_limit(Message(text_of(next++))));
    return true;
  };
  const auto send_all = [&] {
    for (int count = 1; send_one(); ++count) {
      if (count % 500 == 0) peers.client.poller().post(send_one);
    }
  };
  std::array threads{std::jthread(send_all), std::jthread(send_all)};
  for (std::size_t number = 0; number < kMessages; ++number) ASSERT_EQ(peers.at_server.next_text(), text_of(number));
  for (std::jthread& thread : threads) thread.join();
  peers.client.poller().synchronize();
}

TEST_P(Bundles, KeepEachThreadsOrderAndLoseNothingAtAClose) {
  Peers peers(GetParam());
  std::array<std::size_t, 3> taken{};
  std::vector<std::jthread> threads;
  for (std::size_t index = 0; index < taken.size(); ++index) {
    threads.emplace_back([&, index] {
      while (!peers.client.send_beyond_limit(Message(std::to_string(taken[index] * taken.size() + index)))) {
        if (++taken[index] == 5000) peers.client.close();
      }
    });
  }
  threads.clear();
  EXPECT_FALSE(peers.at_server.closed.take());
  std::array<std::size_t, 3> received{};
  while (!peers.at_server.messages.empty()) {
    const std::size_t number = std::stoul(peers.at_server.next_text());
    ASSERT_EQ(number / taken.size(), received[number % taken.size()]++);
  }
  EXPECT_EQ(received, taken);
}

TEST(Bundle, MessageSentAfterACancellationDoesNotJoinTheCancelledOnes) {
  Peers peers(Waiting::event);
  Mailbox<std::size_t> dropped;
  Blockade together(peers.client.poller());
  for (int i = 0; i < 30; ++i) peers.client.send("withdrawn");
  peers.client.cancel_waiting([&](std::size_t count) { dropped.put(count); });
  peers.client.send("kept");
  together.release();
  EXPECT_EQ(dropped.take(), 30U);
  EXPECT_EQ(peers.at_server.next_text(), "kept");
}

// With the shortest packets, a bundle goes out in many, and most of its messages are cut in two.
TEST(Bundle, CancellingCountsItsMessagesAndFinishesOneThatHasBegun) {
  for (const std::size_t size : {10, 100, 200, 300}) {
    constexpr std::size_t kMessages = 3000;
    const TransportOptions narrow{.rq_size = 3, .buffer_size = 128};
    Peers peers(Waiting::event, narrow, narrow);
    Mailbox<std::size_t> dropped;
    Blockade reader(peers.server.poller());
    peers.client.poller().post([&] {
      for (std::size_t number = 0; number < kMessages; ++number) peers.client.send(numbered(number, size));
    });
    for (int turn = 0; turn < 4; ++turn) peers.client.poller().synchronize();
    peers.client.cancel_waiting([&](std::size_t count) { dropped.put(count); });
    const std::size_t begun = kMessages - dropped.take();
    peers.client.send("next");
    reader.release();
    for (std::size_t number = 0; number < begun; ++number)
      ASSERT_EQ(peers.at_server.next_text(), numbered(number, size));
    EXPECT_EQ(peers.at_server.next_text(), "next");
  }
}

TEST(Bundle, TakesNoMessageOnceThePollerIsStopping) {
  Peers peers(Waiting::event);
  Blockade late(peers.client.poller());
  for (int i = 0; i < 4; ++i) ASSERT_FALSE(peers.client.send("taken"));
  peers.client.poller().request_stop();
  EXPECT_EQ(peers.client.send("refused"), Errc::stopped);
  late.release();
  for (int i = 0; i < 4; ++i) EXPECT_EQ(peers.at_server.next_text(), "taken");
}

}  // namespace
}  // namespace cqpoll::test
