#pragma once

#include <cqpoll/mock_gtest.h>

#include <algorithm>
#include <filesystem>
#include <thread>

#include "tests/transport/peers.h"

namespace cqpoll::test {

inline std::ptrdiff_t running_threads() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
}

// Pipes are not counted. Neither cqpoll nor the mock makes a pipe, but UBSan briefly opens a pipe, on any thread, to
// probe an address.
inline std::ptrdiff_t open_descriptors() {
  return std::ranges::count_if(std::filesystem::directory_iterator("/proc/self/fd"), [](const auto& entry) {
    std::error_code closed;
    return !std::filesystem::read_symlink(entry, closed).native().starts_with("pipe:") && !closed;
  });
}

// Gives a test a private, strict fabric. Fails the test if a device object, a descriptor or a thread is left behind.
class OnMock : public mock::MockTest {
 protected:
  explicit OnMock(const mock::FabricOptions& options = {}) : MockTest(options) {
    // ThreadSanitizer starts a thread of its own along with the program's first thread. Make that happen now,
    // so that its thread is in the baseline.
    std::thread([] {}).join();
    descriptors_ = open_descriptors();
    threads_ = running_threads();
  }
  ~OnMock() override {
    EXPECT_TRUE(comes_true([this] { return fabric.live() == mock::LiveObjects{}; })) << "device objects are left";
    EXPECT_TRUE(comes_true([this] { return open_descriptors() <= descriptors_; })) << "descriptors are left";
    EXPECT_TRUE(comes_true([this] { return running_threads() <= threads_; })) << "threads are left";
  }

 private:
  std::ptrdiff_t descriptors_ = 0;
  std::ptrdiff_t threads_ = 0;
};

struct OnMockInEveryMode : OnMock, testing::WithParamInterface<Waiting> {};

// Two hosts echo a small and a large message back and forth until the connection ends.
struct Traffic {
  explicit Traffic(Waiting waiting) : server(waiting), client(waiting, {}, 2) {
    connection.send("small");
    connection.send(large);
    expect_progress();
  }

  void expect_progress() {
    const std::uint64_t goal = round_trips + 4;
    EXPECT_TRUE(comes_true([&] { return round_trips >= goal || !closed.empty(); }));
    EXPECT_TRUE(closed.empty());
    EXPECT_EQ(changed, 0);
  }

  // Runs `action` inside the client's message handler.
  void in_handler(std::function<void(Connection&)> action) { interruptions.put(std::move(action)); }

  Handlers handlers() {
    return {.on_message =
                [this](Connection& peer, Message message) {
                  if (const std::string text = message.to_string(); text != "small" && text != large) ++changed;
                  peer.send(std::move(message));
                  ++round_trips;
                  if (!interruptions.empty()) interruptions.take()(peer);
                },
            .on_close = [this](Connection&, const Error& error) { closed.put(error); }};
  }

  const std::string large = random_text(40'000, 1);
  std::atomic<std::uint64_t> round_trips{0};
  std::atomic<int> changed{0};
  Mailbox<std::function<void(Connection&)>> interruptions;
  Mailbox<Error> closed;
  Host server;
  Host client;
  Listener listener = server.echo();
  Connection connection = client.transport.connect(listener.address(), handlers());
};

}  // namespace cqpoll::test
