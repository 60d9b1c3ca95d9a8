// What was sent before an ending arrives, or the loss is reported.
#include "tests/support/on_mock.h"

namespace cqpoll::test {
namespace {

using std::chrono::milliseconds;

// The server's small window makes a large message take many round trips.
struct Linger : OnMock {
  Connection connect(const Host& host, Handlers handlers = {}) const {
    return host.transport.connect(listener.address(), std::move(handlers));
  }
  // Returns the server's side of the next connection, which takes no message until it is resumed.
  Connection pause_server() {
    Connection server = at_server.opened.take();
    server.pause();
    server.poller().synchronize();
    return server;
  }

  const std::string text = random_text(1 << 20, 1);
  Observer at_server;
  Observer at_client;
  Host server_host{Waiting::event, {.rq_size = 4}};
  Listener listener = server_host.listen(at_server);
};

TEST_F(Linger, MessageArrivesThoughItsSenderLeavesTheScopeAtOnce) {
  {
    const Host host(Waiting::event);
    connect(host).send(text);
  }
  EXPECT_FALSE(at_server.closed.take());
  EXPECT_TRUE(at_server.next_text() == text);
}

TEST_F(Linger, EvenIfTheConnectionHadNotOpenedYet) {
  {
    const Host host(Waiting::event);
    host.transport.start_connect(listener.address(), {}).send(text);
  }
  EXPECT_FALSE(at_server.closed.take());
  EXPECT_TRUE(at_server.next_text() == text);
}

TEST_F(Linger, OpenConnectionSendsWhatItTookAndThenFails) {
  Host host(Waiting::event);
  const Connection client = connect(host, at_client.handlers());
  client.send(text);
  client.send("short, and so not signalled");
  EXPECT_FALSE(host.runtime.stop());
  EXPECT_EQ(at_client.closed.take().code(), Errc::stopped);
  EXPECT_EQ(at_server.closed.take().code(), Errc::peer_lost);
  EXPECT_TRUE(at_server.next_text() == text);
  EXPECT_EQ(at_server.next_text(), "short, and so not signalled");
}

TEST_F(Linger, EndsAfterItsTimeWithAnErrorOnBothSidesAndIsNoStuckCallback) {
  PollerGroupOptions group = group_options(Waiting::event);
  group.poller.stuck_timeout = milliseconds(1000);
  Runtime runtime({{group}});
  const Transport transport(runtime, on_path_under_test({.linger = milliseconds(1500)}));
  const Connection client = transport.connect(listener.address(), at_client.handlers());
  const Connection server = pause_server();
  client.send(text);
  client.close();
  EXPECT_FALSE(runtime.stop());
  EXPECT_EQ(at_client.closed.take().code(), Errc::stopped);
  EXPECT_EQ(at_server.closed.take().code(), Errc::peer_lost);
}

TEST_F(Linger, WaitForClosesReturnsOnceTheMessagesHaveArrived) {
  const Host host(Waiting::event);
  const Connection still_open = connect(host);
  at_server.opened.take();
  Connection client = connect(host);
  const Connection server = pause_server();
  client.send(text);
  client = {};
  EXPECT_TRUE(says(host.transport.wait_for_closes(milliseconds(1)), Errc::timed_out, "still closing"));
  server.resume();
  EXPECT_FALSE(host.transport.wait_for_closes(kPatience));
  EXPECT_FALSE(at_server.messages.empty());

  Mailbox<Error> in_callback;
  still_open.poller().post([&] { in_callback.put(host.transport.wait_for_closes(kPatience)); });
  EXPECT_EQ(in_callback.take().code(), Errc::would_deadlock);
}

TEST_F(Linger, WaitForClosesReportsALossOnce) {
  const Host host(Waiting::event);
  Connection client = connect(host);
  const Connection server = pause_server();
  client.send(text);
  client = {};
  server.abort();
  EXPECT_EQ(host.transport.wait_for_closes(kPatience).code(), Errc::peer_lost);
  EXPECT_FALSE(host.transport.wait_for_closes(kPatience));
}

TEST_F(Linger, MessageThatFindsTheListenerClosedIsAnErrorForItsSenderWhoStillGetsTheReplies) {
  const Host host(Waiting::event);
  const Connection client = connect(host, at_client.handlers());
  Connection server = at_server.opened.take();
  Blockade client_poller(client.poller());
  server.send(text);
  server = {};
  listener.close();
  ASSERT_FALSE(client.send("reaches no handler"));
  client_poller.release();
  EXPECT_TRUE(says(at_client.closed.take(), Errc::peer_lost, "before it had taken every message"));
  EXPECT_TRUE(at_client.next_text() == text);
  EXPECT_TRUE(at_server.messages.empty());
}

TEST_F(Linger, SidesThatBothDropAMessageEndWithoutATimeout) {
  const TransportOptions patient{.peer_timeout = std::chrono::hours(1)};
  Peers peers(Waiting::event, patient, patient);
  peers.listener.close();
  for (Connection* side : {&peers.client, &peers.server}) {
    side->pause();
    side->poller().synchronize();
  }
  for (Connection* side : {&peers.client, &peers.server}) side->send("dropped");
  Blockade server_poller(peers.server.poller());
  peers.client = {};
  peers.client_host.runtime.group().pollers()[0].synchronize();
  peers.server.poller().post([&] { peers.server = {}; });
  server_poller.release();
  for (const Host* host : {&peers.server_host, &peers.client_host}) {
    host->runtime.group().pollers()[0].synchronize();
    const Error error = host->transport.wait_for_closes(kPatience);
    EXPECT_NE(error.code(), Errc::timed_out) << error.what();
  }
}

TEST_F(Linger, StopFinishesAWriteOfManyChunksAndTheMessageBehindIt) {
  std::vector<std::byte> target(8 << 20);
  std::vector<std::byte> source(target.size(), std::byte{7});
  const Exposure exposure = server_host.transport.expose(target, Access::write);
  Host host(Waiting::event, {.linger = kPatience});
  const Memory memory = host.transport.register_memory(source);
  const Connection client = connect(host);
  ASSERT_FALSE(client.write(exposure.key(), 0, memory, source, [](const Error&) {}));
  client.send("written");
  host.runtime.stop();
  EXPECT_EQ(at_server.next_text(), "written");
  EXPECT_TRUE(target == source);
}

TEST_F(Linger, StoppingTheRuntimeEndsTheConnectionsOfAPollerThatTheHostDrives) {
  Runtime runtime({.groups = {}});
  Poller poller;
  const Transport transport(runtime, {poller.handle()}, on_path_under_test({}));
  const auto turn_until = [&](const auto& mailbox) {
    return comes_true([&] {
      for (int turn = 0; turn < 100; ++turn) poller.poll_once();
      return !mailbox.empty();
    });
  };
  const Connection open = transport.start_connect(listener.address(), at_client.handlers());
  ASSERT_TRUE(turn_until(at_client.opened));
  const Connection connecting = transport.start_connect(listener.address(), at_client.handlers());
  open.send(text);
  runtime.stop();
  for (int ended = 0; ended < 2; ++ended) {
    ASSERT_TRUE(turn_until(at_client.closed));
    EXPECT_EQ(at_client.closed.take().code(), Errc::stopped);
  }
  EXPECT_FALSE(open.is_open());
  EXPECT_TRUE(at_server.next_text() == text);
}

}  // namespace
}  // namespace cqpoll::test
