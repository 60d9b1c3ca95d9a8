// Handlers that do not keep up. That must slow the senders down, fairly, and do nothing else.
#include "tests/support/on_mock.h"

namespace cqpoll::test {
namespace {

using std::chrono::milliseconds;

constexpr milliseconds kPeerTimeout{1000};
const TransportOptions kImpatient{.peer_timeout = kPeerTimeout};

// Counts each client's messages, and takes a millisecond for each until it is told to hurry.
class SlowServer {
 public:
  explicit SlowServer(std::size_t clients) : counts_(clients) {}

  Connection connect(const Host& from, std::size_t client, Handlers handlers) const {
    return from.transport.connect(listener_.address(), std::move(handlers), {.data = std::to_string(client)});
  }
  std::size_t count_of(std::size_t client) const { return counts_[client].load(); }
  void hurry() { is_slow_.store(false); }
  void pass(milliseconds time) const {
    Signal has_passed;
    host_.transport.call_after(time, [&] { has_passed.raise(); });
    has_passed.wait();
  }

  Mailbox<Error> closed;

 private:
  Handlers accept(const Connection& client) {
    const auto on_message = [this, &count = counts_.at(std::stoul(client.info().peer_data))](Connection&, Message) {
      if (is_slow_.load()) std::this_thread::sleep_for(milliseconds(1));
      ++count;
    };
    return {.on_message = on_message, .on_close = [this](Connection&, const Error& error) { closed.put(error); }};
  }

  std::deque<std::atomic<std::size_t>> counts_;
  std::atomic<bool> is_slow_{true};
  Host host_{Waiting::event, kImpatient};
  Listener listener_ = host_.transport.listen(kAnyPort, [this](Connection& client) { return accept(client); });
};

struct Overload : OnMock {
  Observer at_clients;
};

// The clients close at once, so their closes have to wait for the handler too.
TEST_F(Overload, SlowHandlerServesClientsOfEverySizeInTurnAndLosesNone) {
  constexpr std::size_t kClients = 30;
  constexpr std::size_t kMessages = 1000;
  SlowServer server(kClients + 1);
  const Host host(Waiting::event, kImpatient);
  const Connection idle = server.connect(host, kClients, {});
  const std::vector<std::byte> bytes(8000);
  std::vector<Connection> clients;
  for (std::size_t i = 0; i < kClients; ++i) clients.push_back(server.connect(host, i, at_clients.handlers()));
  Blockade all_at_once(idle.poller());
  for (std::size_t i = 0; i < kClients; ++i) {
    for (std::size_t sent = 0; sent < kMessages; ++sent) {
      ASSERT_FALSE(clients[i].send(Message::borrow(std::span(bytes).first(i % 3 == 0 ? 8000 : 8))));
    }
    clients[i].close();
  }
  all_at_once.release();

  std::vector<std::size_t> before(kClients);
  ASSERT_TRUE(comes_true([&] {
    for (std::size_t i = 0; i < kClients; ++i) before[i] = server.count_of(i);
    return std::ranges::min(before) != 0;
  }));
  server.pass(2 * kPeerTimeout);
  std::vector<std::size_t> served(kClients);
  for (std::size_t i = 0; i < kClients; ++i) served[i] = server.count_of(i) - before[i];
  EXPECT_GE(4 * std::ranges::min(served) + 4, std::ranges::max(served)) << testing::PrintToString(served);

  server.hurry();
  for (std::size_t i = 0; i < kClients; ++i) {
    EXPECT_STREQ(at_clients.closed.take().what(), "no error");
    EXPECT_STREQ(server.closed.take().what(), "no error");
  }
  for (std::size_t i = 0; i < kClients; ++i) EXPECT_EQ(server.count_of(i), kMessages);
  EXPECT_TRUE(idle.is_open()) << idle.stats().first_error.what();
}

TEST_F(Overload, OnePacketThatTakesLongerThanThePeerTimeoutEndsNothing) {
  constexpr std::size_t kMessages = 10'000;
  SlowServer server(1);
  const Host host(Waiting::event, kImpatient);
  const Connection client = server.connect(host, 0, at_clients.handlers());
  Blockade few_packets(client.poller());
  for (std::size_t sent = 0; sent < kMessages; ++sent) ASSERT_FALSE(client.send(Message()));
  client.close();
  few_packets.release();
  server.pass(2 * kPeerTimeout);
  server.hurry();
  EXPECT_STREQ(at_clients.closed.take().what(), "no error");
  EXPECT_EQ(server.count_of(0), kMessages);
}

TEST_F(Overload, BusyServerStillNoticesAFrozenPeer) {
  SlowServer server(2);
  const Host busy_host(Waiting::event, kImpatient);
  const Host frozen_host(Waiting::event, kImpatient);
  const Connection busy = server.connect(busy_host, 0, {});
  const Connection frozen = server.connect(frozen_host, 1, {});
  for (int sent = 0; sent < 50'000; ++sent) ASSERT_FALSE(busy.send(Message()));
  const Blockade freeze(frozen.poller());
  EXPECT_TRUE(says(server.closed.take(), Errc::timed_out, "frozen"));
  EXPECT_LT(server.count_of(0), 50'000U);
  EXPECT_TRUE(busy.is_open());
  server.hurry();
}

TEST_F(Overload, WhatHadArrivedBeforeThePeerDiedIsStillDelivered) {
  constexpr std::size_t kMessages = 500;
  SlowServer server(1);
  const Host host(Waiting::event);
  const Connection client = server.connect(host, 0, at_clients.handlers());
  client.send(Message());
  ASSERT_TRUE(comes_true([&] { return server.count_of(0) == 1; }));
  Blockade one_packet(client.poller());
  client.poller().post([&] {
    for (std::size_t sent = 1; sent < kMessages; ++sent) client.send(Message());
  });
  one_packet.release();
  ASSERT_TRUE(comes_true([&] { return server.count_of(0) > 2; }));
  client.abort();
  EXPECT_EQ(server.closed.take().code(), Errc::peer_lost);
  EXPECT_EQ(server.count_of(0), kMessages);
}

// The server's handler pauses at every message, and the test drives the server's poller.
struct Pause : OnMock {
  void turn_until(const std::function<bool()>& condition) {
    ASSERT_TRUE(comes_true([&] {
      for (int turn = 0; turn < 20; ++turn) poller.poll_once();
      return condition();
    }));
  }

  Handlers accept(const Connection& peer) {
    server = peer;
    return {.on_message =
                [this](Connection& self, const Message& message) {
                  heard.push_back(message.to_string());
                  self.pause();
                },
            .on_close = [this](Connection&, const Error& error) { server_closed.put(error); }};
  }

  std::vector<std::string> heard;
  Mailbox<Error> server_closed;
  Observer at_client;
  Host client_host{Waiting::event};
  Poller poller;
  Transport transport{client_host.runtime, {poller.handle()}, on_path_under_test({})};
  Connection server;
  Listener listener = transport.listen(kAnyPort, [this](Connection& peer) { return accept(peer); });
  Connection client = client_host.transport.start_connect(listener.address(), at_client.handlers());
};

TEST_F(Pause, HoldsBackEveryFurtherMessageAndResumeGoesOnInOrder) {
  const auto text = [](std::uint32_t index) { return random_text(index % 4 == 3 ? 100'000 : index, index); };
  for (std::uint32_t index = 0; index < 20; ++index) client.send(text(index));
  for (std::uint32_t index = 0; index < 20; ++index) {
    turn_until([&] { return heard.size() > index; });
    ASSERT_EQ(heard.size(), index + 1);
    EXPECT_TRUE(heard.back() == text(index));
    server.resume();
  }
}

TEST_F(Pause, YieldsToAPeerWhoseEndOfStreamHasArrived) {
  for (int index = 0; index < 20; ++index) client.send("small");
  turn_until([&] { return !heard.empty(); });
  client.close();
  turn_until([&] { return !server_closed.empty(); });
  EXPECT_EQ(heard.size(), 20U);
  EXPECT_FALSE(server_closed.take());
  EXPECT_FALSE(at_client.closed.take());
}

}  // namespace
}  // namespace cqpoll::test
