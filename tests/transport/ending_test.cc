// How connections end, and who keeps what alive.
#include <thread>

#include "tests/transport/peers.h"

namespace cqpoll::test {
namespace {

struct Ending : testing::TestWithParam<Waiting> {};
IN_EVERY_WAITING_MODE(Ending);

TEST_P(Ending, CloseDeliversEverythingAndThenEndsCleanly) {
  Peers peers(GetParam());
  const std::string text = random_text(1 << 20, 1);
  ASSERT_FALSE(peers.client.send(text));
  peers.client.close();
  peers.client.close();
  EXPECT_EQ(peers.client.send("late"), Errc::closed);
  EXPECT_FALSE(peers.at_server.closed.take());
  ASSERT_FALSE(peers.at_server.messages.empty());
  EXPECT_TRUE(peers.at_server.next_text() == text);
  EXPECT_FALSE(peers.at_client.closed.take());
  EXPECT_FALSE(peers.server.is_open());
}

TEST_P(Ending, BothSidesMayCloseAtOnce) {
  Peers peers(GetParam());
  Blockade client_poller(peers.client.poller());
  Blockade server_poller(peers.server.poller());
  peers.client.close();
  peers.server.close();
  client_poller.release();
  server_poller.release();
  EXPECT_FALSE(peers.at_client.closed.take());
  EXPECT_FALSE(peers.at_server.closed.take());
}

TEST_P(Ending, EveryMessageTakenDuringThePeersCloseArrives) {
  Peers peers(GetParam());
  int taken = 0;
  std::thread sender([&] {
    for (; peers.server.is_open(); std::this_thread::yield()) taken += peers.server.send("x") ? 0 : 1;
  });
  peers.at_client.messages.take();
  peers.client.close();
  sender.join();
  ASSERT_FALSE(peers.at_client.closed.take());
  int arrived = 1;
  for (; !peers.at_client.messages.empty(); ++arrived) peers.at_client.messages.take();
  EXPECT_EQ(arrived, taken);
}

TEST_P(Ending, AbortIsAnErrorOnBothSides) {
  Peers peers(GetParam());
  peers.client.abort();
  EXPECT_EQ(peers.at_client.closed.take().code(), Errc::aborted);
  EXPECT_TRUE(says(peers.at_server.closed.take(), Errc::peer_lost, peers.server.peer_address()));
  EXPECT_EQ(peers.server.send("late"), Errc::peer_lost);
}

TEST_P(Ending, HandlerThatAbortsHearsNoMoreOfTheSameBatch) {
  Observer observer;
  const Host host(GetParam());
  const Listener listener = host.transport.listen(kAnyPort, [](Connection& peer, const Message&) {
    for (int i = 0; i < 50; ++i) peer.send("one of many");
  });
  Handlers handlers = observer.handlers();
  int heard = 0;
  handlers.on_message = [&](Connection& connection, const Message&) {
    if (++heard == 2) connection.abort();
  };
  const Connection connection = host.transport.connect(listener.address(), handlers);
  connection.send("go");
  EXPECT_EQ(observer.closed.take().code(), Errc::aborted);
  EXPECT_EQ(heard, 2);
}

TEST_P(Ending, CloseToAPeerThatNeverAnswersTimesOut) {
  Peers peers(GetParam(), {.peer_timeout = std::chrono::milliseconds(1000)});
  const Blockade frozen(peers.server.poller());
  peers.client.close();
  EXPECT_TRUE(says(peers.at_client.closed.take(), Errc::timed_out, "1000 ms"));
}

TEST_P(Ending, AbortThatDropsAMessageIsNeverAGracefulCloseForThePeer) {
  Observer observer;
  const Host host(GetParam());
  const Listener listener = host.transport.listen(kAnyPort, [](Connection& peer, const Message&) { peer.abort(); });
  Blockade one_packet(host.runtime.background());
  const Connection connection = host.transport.start_connect(listener.address(), observer.handlers());
  connection.send("first");
  connection.send("dropped");
  connection.close();
  one_packet.release();
  EXPECT_TRUE(observer.closed.take());
}

// One poll gives the client the whole answer to its close, and also the end of the flush that the server's hang-up
// began. So the connection ends before any task that abort() posts can run.
TEST_P(Ending, AbortThatDropsAMessageIsNeverAGracefulCloseForTheSideThatAborts) {
  Observer at_client;
  Observer at_server;
  Signal poll_is_held;
  Signal poll_may_end;
  bool has_aborted = false;
  const Host client_host(GetParam(), {.shared_receives = false});  // the flush then needs no asynchronous event
  const Host server_host(GetParam());
  const Listener listener = server_host.listen(at_server);
  Handlers handlers = at_client.handlers();
  handlers.on_message = [&](Connection& connection, const Message&) {
    has_aborted = true;
    connection.abort();
  };
  const Connection client = client_host.transport.connect(listener.address(), handlers);
  const Connection server = at_server.opened.take();
  client.send("until the client has its credits");
  at_server.messages.take();
  const auto finish_a_turn = [](const PollerHandle& poller) {
    for (int i = 0; i < 2; ++i) poller.synchronize();
  };

  // A turn runs its tasks before it polls. So the client's poller is held in a poll, by another connection's handler,
  // and the hang-up's task then runs before the poll that finds the server's packets.
  const Listener holder = client_host.transport.listen(kAnyPort, [&](Connection&, const Message&) {
    poll_is_held.raise();
    poll_may_end.wait();
  });
  const Connection to_holder = client_host.transport.connect(holder.address(), Handlers());

  Blockade server_poller(server.poller());
  client.close();
  finish_a_turn(client.poller());
  to_holder.send("holds the poll");
  poll_is_held.wait();
  EXPECT_FALSE(server.send("aborts"));
  EXPECT_FALSE(server.send("is dropped"));
  server_poller.release();
  finish_a_turn(server.poller());
  server.abort();
  at_server.closed.take();
  finish_a_turn(server_host.runtime.background());
  finish_a_turn(client_host.runtime.background());
  poll_may_end.raise();

  const Error error = at_client.closed.take();
  EXPECT_TRUE(error);
  // On a device with latency, the server's abort may have dropped both messages.
  EXPECT_EQ(error.code() == Errc::aborted, has_aborted) << error.what();
}

TEST_P(Ending, PausedSideCanStillCloseGracefully) {
  Peers peers(GetParam());
  peers.server.pause();
  peers.server.poller().synchronize();
  peers.client.send(random_text(1 << 20, 1));
  peers.client.poller().synchronize();
  peers.server.close();
  EXPECT_FALSE(peers.at_server.closed.take());
}

TEST_P(Ending, FrozenPeerIsNoticedWithNothingInFlight) {
  Peers peers(GetParam(), {.peer_timeout = std::chrono::milliseconds(1000)});
  const Blockade frozen(peers.server.poller());
  EXPECT_TRUE(says(peers.at_client.closed.take(), Errc::timed_out, "frozen or cut off"));
}

TEST_P(Ending, CloseToAPeerThatAnswersButNeverReadsTimesOut) {
  Peers peers(GetParam(), {.peer_timeout = std::chrono::milliseconds(1000)});
  peers.server.pause();
  peers.server.poller().synchronize();
  peers.client.send(random_text(1 << 20, 1));
  peers.client.close();
  EXPECT_TRUE(says(peers.at_client.closed.take(), Errc::timed_out, "while closing"));
}

TEST_P(Ending, DroppingTheLastHandleClosesGracefullyAndSilencesTheHandlers) {
  Peers peers(GetParam());
  ASSERT_FALSE(peers.client.send("parting words"));
  peers.client = {};
  EXPECT_EQ(peers.at_server.next_text(), "parting words");
  EXPECT_FALSE(peers.at_server.closed.take());
  peers.client_host.runtime.stop();
  EXPECT_TRUE(peers.at_client.closed.empty());
}

TEST_P(Ending, DroppingAListenerClosesOnlyTheConnectionsThatNobodyKept) {
  Observer unkept;
  Peers peers(GetParam());
  const std::string address = peers.listener.address();
  const Connection other = peers.client_host.transport.connect(address, unkept.handlers());
  peers.at_server.opened.take();
  peers.listener = {};
  EXPECT_FALSE(unkept.closed.take());
  ASSERT_FALSE(peers.client.send("still here"));
  EXPECT_EQ(peers.at_server.next_text(), "still here");
  EXPECT_EQ(error_of([&] { return peers.client_host.transport.connect(address, {}); }).code(),
            std::errc::connection_refused);
}

TEST_P(Ending, StopEndsConnectionsAndTheirPeersNotice) {
  Peers peers(GetParam());
  EXPECT_FALSE(peers.server_host.runtime.stop());
  ASSERT_FALSE(peers.at_server.closed.empty());
  EXPECT_EQ(peers.at_server.closed.take().code(), Errc::stopped);
  EXPECT_EQ(peers.at_client.closed.take().code(), Errc::peer_lost);
  EXPECT_EQ(error_of([&] { return peers.client_host.transport.connect(peers.listener.address(), {}); }).code(),
            std::errc::connection_refused);
}

TEST_P(Ending, HandlesOutliveTheirRuntime) {
  auto host = std::make_unique<Host>(GetParam());
  const Transport transport = host->transport;
  const Listener listener = host->echo();
  const Connection connection = transport.connect(listener.address(), {});
  host.reset();
  EXPECT_EQ(connection.send("late"), Errc::stopped);
  connection.close();
  connection.abort();
  EXPECT_EQ(error_of([&] { return transport.connect(listener.address(), {}); }).code(), Errc::stopped);
  EXPECT_EQ(error_of([&] { return transport.listen(kAnyPort, [](Connection&, Message) {}); }).code(), Errc::stopped);
}

TEST(EmptyConnection, ActsAsAClosedOne) {
  const Connection connection;
  EXPECT_EQ(connection.send("x"), Errc::closed);
  EXPECT_FALSE(connection.is_open());
  EXPECT_EQ(connection.poller().state(), RunState::stopped);
}

}  // namespace
}  // namespace cqpoll::test
