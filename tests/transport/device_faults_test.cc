// Tests of fabrics and devices that fail, and of completions that come at the worst time.
#include "tests/support/on_mock.h"

namespace cqpoll::test {
namespace {

using mock::Completions;
using std::chrono::milliseconds;

std::string two_devices() {
  return path_has("urma") ? "[device a]\napi = urma\n[device b]\napi = urma" : "[device a]\n[device b]";
}

struct DeviceFaults : OnMock {
  DeviceFaults() : OnMock({.machine = two_devices(), .chaos_seed = 11}) {}

  Observer observer;
};

// Without chaos the mock executes a request inside the call that posts it. So a message has arrived in the peer's
// completion queue when the post returns.
struct DeviceFaultsWithoutChaos : OnMock {
  DeviceFaultsWithoutChaos() : OnMock({.machine = two_devices()}) {}

  Observer observer;
};

TEST_F(DeviceFaults, NothingOfAnOldConnectionReachesANewOneWithItsNumber) {
  const Host client(Waiting::event);
  const Host server(Waiting::event);
  std::string address = kAnyPort;
  for (int round = 0; round < 100; ++round) {
    const std::string name = std::to_string(round);
    const Listener listener = server.transport.listen(address, [&](Connection& peer, const Message&) {
      for (int i = 0; i < 3; ++i) peer.send(name + std::string(9000, ' '));
    });
    address = listener.address();
    Observer heard;
    const Connection connection = client.transport.connect(address, heard.handlers());
    connection.send("who?");
    ASSERT_TRUE(heard.next_text() == name + std::string(9000, ' '));
    fabric.hold(Completions::all);
    connection.send("again");
    connection.abort();
    connection.poller().synchronize();
    fabric.release();
    ASSERT_EQ(heard.closed.take().code(), Errc::aborted);
  }
}

TEST_F(DeviceFaults, UnreachablePeerFailsAloneAndTakesNothingFromAHealthyOne) {
  const Host b(Waiting::event, {.device = "b"});
  const Listener unreachable = b.echo();
  Traffic healthy(Waiting::event);
  // The client has two pollers, and each poller gets one of these connections.
  const Connection first = healthy.client.transport.connect(unreachable.address(), observer.handlers());
  const Connection second = healthy.client.transport.connect(unreachable.address(), observer.handlers());
  fabric.inject("blackhole:b");
  for (int i = 0; i < 200; ++i) (i % 2 == 0 ? first : second).send(std::string(400, 'x'));
  healthy.expect_progress();
  for (int i = 0; i < 2; ++i) EXPECT_EQ(observer.closed.take().code(), Errc::peer_lost);
  healthy.expect_progress();
}

TEST_F(DeviceFaults, OperationKeepsItsMemoryUntilTheDeviceLetsGo) {
  for (const bool is_ever_flushed : {true, false}) {
    const PagedText near(random_text(PagedText::kPage, 1));
    const PagedText far(random_text(PagedText::kPage, 2));
    Mailbox<Error> outcome;
    Host client(Waiting::event);
    const Host server(Waiting::event);
    const Listener listener = server.echo();
    const Memory memory = client.transport.register_memory(near.bytes());
    const Exposure exposure = server.transport.expose(far.bytes(), Access::read);
    const Connection connection = client.transport.connect(listener.address(), observer.handlers());
    fabric.hold(Completions::all);
    const std::uint64_t destroyed_before = fabric.calls("destroy_qp");
    connection.read(exposure.key(), 0, memory, near.bytes(), [&](const Error& error) {
      EXPECT_TRUE(is_ever_flushed || fabric.calls("destroy_qp") > destroyed_before);
      outcome.put(error);
    });
    for (int i = 0; i < 2; ++i) connection.poller().synchronize();
    connection.abort();
    observer.closed.take();
    EXPECT_TRUE(outcome.empty());
    is_ever_flushed ? fabric.release() : static_cast<void>(client.runtime.stop());
    outcome.take();
    fabric.release();
  }
}

TEST_F(DeviceFaults, LinkThatIsNeverFlushedIsDestroyedInTheEnd) {
  const Host host(Waiting::event, {.peer_timeout = milliseconds(250)});
  const Host patient(Waiting::event);
  const Listener listener = patient.echo();
  const Connection connection =
      host.transport.start_connect(listener.address(), observer.handlers(), {.timeout = kPatience});
  observer.opened.take();
  fabric.hold(Completions::all);
  connection.abort();
  EXPECT_TRUE(comes_true([&] { return fabric.live().qps < 2; }));
  fabric.release();
}

TEST_F(DeviceFaults, AbortedSendsKeepTheirBuffersUntilTheDeviceLetsGo) {
  const int count = is_exhaustive() ? 1000 : 40;
  std::string bytes(32 * 1024, 'x');
  std::atomic<int> released{0};
  const std::size_t pool_before = pool_usage().in_use;
  {
    const Host host(Waiting::event, {.peer_timeout = std::chrono::minutes(10)});
    const Listener listener = host.echo();
    const Memory memory = host.transport.register_memory(std::as_writable_bytes(std::span(bytes)));
    std::vector<Connection> connections;
    for (int i = 0; i < count; ++i)
      connections.push_back(host.transport.connect(listener.address(), observer.handlers()));
    for (const Connection& connection : connections) {
      connection.send("until both sides have their credits");
      observer.messages.take();
    }
    fabric.inject("delay:1000s");
    fabric.hold(Completions::all);
    for (const Connection& connection : connections) {
      Message pieces;
      for (std::size_t i = 0; i < 32; ++i)
        pieces.append(memory.message(std::as_bytes(std::span(bytes)).subspan(i * 1024, 1024),
                                     i == 0 ? [&] { ++released; } : std::function<void()>()));
      connection.send(std::move(pieces));
    }
    for (int i = 0; i < 2; ++i) connections[0].poller().synchronize();
    for (const Connection& connection : connections) connection.abort();
    // on_close comes even though the device has not flushed the queue pairs.
    for (int i = 0; i < count; ++i) EXPECT_EQ(observer.closed.take().code(), Errc::aborted);
    EXPECT_EQ(released, 0);
    fabric.release();
    EXPECT_TRUE(comes_true([&] { return released == count && fabric.live().qps == 0; }));
    while (!observer.opened.empty()) observer.opened.take();
  }
  // The blocking threads that freed the links' receive buffers give back their caches as they end.
  EXPECT_TRUE(comes_true([&] { return pool_usage().in_use == pool_before; }));
}

TEST_F(DeviceFaults, FirstRealErrorIsReportedAndNotAFlush) {
  Peers peers(Waiting::event);
  peers.client.send("until both sides have their credits");
  peers.at_server.messages.take();
  const Blockade deaf(peers.server_host.runtime.background());
  const Blockade mute(peers.server.poller());
  fabric.inject("status:LOC_QP_OP_ERR");
  peers.client.send(random_text(100'000, 1));
  EXPECT_TRUE(says(peers.at_client.closed.take(), Errc::device_failure, "operation error"));
}

TEST_F(DeviceFaults, PortThatGoesDownIsNotTakenForADeadPeer) {
  Peers peers(Waiting::event, {.device = "a", .peer_timeout = milliseconds(1000)}, {.device = "b"});
  fabric.inject("flap:a,for=60s");
  peers.client.send("into the void");
  EXPECT_TRUE(says(peers.at_client.closed.take(), Errc::device_failure, "port 1 of a on this host is down"));
  EXPECT_EQ(peers.at_server.closed.take().code(), Errc::peer_lost);
}

TEST_F(DeviceFaults, CreditThatOvertakesTheSendCompletionOverflowsNothing) {
  Peers peers(Waiting::event, {.sq_size = 8});
  fabric.hold(Completions::sends);
  for (std::uint32_t i = 0; i < 40; ++i) peers.client.send(random_text(8000, i));
  for (std::uint32_t i = 0; i < 40; ++i) {
    if (i == 4) fabric.release();
    ASSERT_TRUE(peers.at_server.next_text() == random_text(8000, i));
  }
}

TEST_F(DeviceFaults, PingsAndGrantsFindASlotAtTheSmallestDepths) {
  const TransportOptions tiny{
      .sq_size = 1, .rq_size = 1, .buffer_size = 128, .peer_timeout = milliseconds(2000), .shared_receives = false};
  Peers peers(Waiting::event, tiny, tiny);
  for (const Connection& side : {peers.client, peers.server}) side.pause();
  for (const Connection& side : {peers.client, peers.server}) side.send(random_text(5000, 1));
  const std::uint64_t posts = fabric.calls("post_send");
  ASSERT_TRUE(comes_true([&] { return fabric.calls("post_send") >= posts + 8; })) << "paused sides must still ping";
  for (const Connection& side : {peers.client, peers.server}) side.resume();
  peers.client.close();
  for (Observer* side : {&peers.at_client, &peers.at_server}) {
    EXPECT_EQ(side->next_text(), random_text(5000, 1));
    EXPECT_FALSE(side->closed.take());
  }
}

TEST_F(DeviceFaultsWithoutChaos, ReplyBetweenThePollAndTheArmingOfAnyQueueIsNotSleptOn) {
  // The deep send queues spread the connections over several completion queues. The long timeout keeps a timer from
  // waking a poller that has missed a completion.
  const TransportOptions no_timers{.sq_size = 1000, .peer_timeout = std::chrono::hours(24)};
  Signal go_on;
  const auto on_message = [&](Connection&, Message message) {
    const bool blocks = message.to_string() == "block";
    observer.messages.put(std::move(message));
    if (blocks) go_on.wait();
  };
  const Host server(Waiting::polling, no_timers);
  const Host client(Waiting::event, no_timers);
  Mailbox<Connection> last_sender;
  const Listener listener = server.transport.listen(kAnyPort, [&](Connection& peer, Message message) {
    last_sender.put(peer);
    peer.send(std::move(message));
  });
  std::vector<Connection> connections;
  for (int i = 0; i < 5; ++i)
    connections.push_back(client.transport.connect(listener.address(), {.on_message = on_message}));
  std::vector<Connection> far_ends;
  for (const Connection& connection : connections) {
    for (int i = 0; i < 2; ++i) connection.send(std::string(20'000, 'x'));  // makes both windows grow
    for (int i = 0; i < 2; ++i) observer.messages.take();
    // This round trip returns every credit to the far end. Later, hold() would hide a grant that was not polled yet.
    connection.send("credits");
    observer.messages.take();
    for (int i = 0; i < 2; ++i) last_sender.take();
    far_ends.push_back(last_sender.take());
  }
  for (const Connection& far_end : far_ends) {
    // This message wakes the poller, which reads the queue's event and then stays in the handler. The queue is now
    // unarmed, and no unread event is left to wake the poller by luck.
    far_end.send("block");
    EXPECT_EQ(observer.next_text(), "block");

    fabric.hold(Completions::receives);
    const std::uint64_t posts = fabric.calls("post_send");
    far_end.send("late");
    EXPECT_TRUE(comes_true([&] { return fabric.calls("post_send") > posts; }));
    // The mock counts a call when the call begins. After the poller's next whole turn, the post has returned.
    for (int i = 0; i < 2; ++i) far_end.poller().synchronize();

    fabric.before_arm([this](ibv_cq*) { fabric.release(); });
    go_on.raise();
    EXPECT_EQ(observer.next_text(), "late");
    fabric.before_arm({});
  }
}

TEST_F(DeviceFaults, IdleConnectionsLeaveThePollerAsleepAndAMessageWakesIt) {
  const Host host(Waiting::adaptive, {.peer_timeout = std::chrono::hours(1)});
  const Listener listener = host.echo();
  std::vector<Connection> connections;
  for (int i = 0; i < 100; ++i) connections.push_back(host.transport.connect(listener.address(), observer.handlers()));
  std::uint64_t polls = 0;
  int still = 0;
  EXPECT_TRUE(comes_true(
      [&] { return (still = std::exchange(polls, fabric.calls("poll_cq")) == polls ? still + 1 : 0) == 200; }));
  connections[57].send("wake");
  EXPECT_EQ(observer.next_text(), "wake");
}

TEST_F(DeviceFaults, CutOffPeerIsNoticedWithNothingInFlight) {
  Peers peers(Waiting::event, {.peer_timeout = milliseconds(1000)});
  fabric.inject("blackhole");
  const Error error = peers.at_client.closed.take();
  EXPECT_TRUE(error.code() == Errc::peer_lost || error.code() == Errc::timed_out) << error.what();
}

TEST_F(DeviceFaults, AfterAFlapOldConnectionsHaveFailedOnceAndNewOnesWork) {
  for (const bool sends_never_complete : {false, true}) {
    const TransportOptions options{.device = "a", .peer_timeout = milliseconds(1000)};
    Peers peers(Waiting::event, options, options);
    if (sends_never_complete) fabric.hold(Completions::sends);
    fabric.inject("flap:a,for=1000s");
    peers.client.send("lost");
    EXPECT_TRUE(peers.at_client.closed.take());
    EXPECT_TRUE(says(error_of([&] { return peers.client_host.transport.connect(peers.listener.address(), {}); }),
                     Errc::no_device, "not active"));
    // This fault makes the transports miss the port-up event.
    if (sends_never_complete) fabric.inject("fail:get_async_event,errno=EAGAIN,times=all");
    fabric.release();
    sends_never_complete ? fabric.inject("flap:a,for=1ms") : fabric.heal();
    const Listener listener = peers.server_host.echo();
    EXPECT_TRUE(comes_true(
        [&] { return !error_of([&] { return peers.client_host.transport.connect(listener.address(), {}); }); }));
    EXPECT_TRUE(echoes(peers.client_host, listener.address()));
    EXPECT_TRUE(peers.at_client.closed.empty());
  }
}

TEST_F(DeviceFaults, RemovedDeviceFailsItsOwnConnectionsAndIsUsableWhenItIsBack) {
  Traffic on_a(Waiting::event);
  const Host host(Waiting::event, {.device = "b"});
  const Listener listener = host.echo();
  const Connection doomed = host.transport.connect(
      listener.address(), {.on_message = [](Connection& peer, Message each) { peer.send(std::move(each)); },
                           .on_close = observer.handlers().on_close});
  doomed.send("for ever");
  fabric.inject("remove:b");
  EXPECT_TRUE(observer.closed.take());
  EXPECT_EQ(error_of([&] { return host.transport.connect(listener.address(), {}); }).code(), Errc::no_device);
  on_a.expect_progress();
  fabric.heal();
  EXPECT_TRUE(echoes(host, listener.address()));
}

TEST_F(DeviceFaults, RefusedRegistrationNamesTheDeviceAndMayBeTriedAgain) {
  const Host host(Waiting::event, {.device = "b"});
  const PagedText text(random_text(PagedText::kPage, 1));
  const auto register_it = [&] { return host.transport.register_memory(text.bytes()); };
  host.runtime.background().synchronize();
  fabric.inject("fail:reg_mr,times=all");
  EXPECT_TRUE(std::string_view(error_of(register_it).what()).starts_with("b: "));
  fabric.heal();
  EXPECT_TRUE(register_it());
}

TEST_F(DeviceFaults, ReceiveQueueThatTakesNoMoreBuffersFailsItsConnections) {
  // With larger buffers the server posts fewer of them than the client, so a shared queue of the server's runs out
  // first.
  Peers peers(Waiting::event, {}, {.buffer_size = 64 * 1024});
  const bool is_shared = fabric.live().srqs != 0 && !path_has("urma");
  fabric.inject(fabric.live().srqs != 0 ? "fail:post_srq_recv,times=all" : "fail:post_recv,times=all");
  peers.client.send(random_text(2 << 20, 1));
  const Error at_server = peers.at_server.closed.take();
  const Error at_client = peers.at_client.closed.take();
  const Error& cause = is_shared || at_server.code() == Errc::device_failure ? at_server : at_client;
  EXPECT_TRUE(says(cause, Errc::device_failure, "_post_"));
  EXPECT_FALSE(says(cause, Errc::device_failure, "ulimit"));
  EXPECT_TRUE(at_server && at_client);
}

// Returns once the transport has had the time to count a stall twice over. The timers here run on the same poller as
// the transport's check for stalls, so a slow machine delays both alike.
void await_stall_checks(const Transport& transport, milliseconds stall_after) {
  for (int i = 0; i < 3; ++i) {
    Signal is_due;
    transport.call_after(stall_after, [&is_due] { is_due.raise(); });
    is_due.wait();
  }
}

TEST_F(DeviceFaults, StallingHandlerIsCountedOnce) {
  constexpr milliseconds kStallAfter{200};
  Signal go_on;
  const Host host(Waiting::event, {.stall_after = kStallAfter});
  const Listener listener = host.transport.listen(kAnyPort, [&](Connection&, const Message&) { go_on.wait(); });
  const Connection connection = host.transport.connect(listener.address(), {});
  const auto stalls = [&] { return host.transport.stats().pollers[0].stalls; };
  const std::uint64_t before = stalls();

  connection.send("block");
  EXPECT_TRUE(comes_true([&] { return stalls() > before; }));
  await_stall_checks(host.transport, kStallAfter);
  EXPECT_EQ(stalls(), before + 1) << "while the handler still blocks";

  go_on.raise();
  await_stall_checks(host.transport, kStallAfter);
  EXPECT_EQ(stalls(), before + 1) << "while the poller is idle";

  const std::uint64_t after_the_first = stalls();
  connection.send("block again");
  EXPECT_TRUE(comes_true([&] { return stalls() > after_the_first; })) << "a later stall counts too";
  go_on.raise();
}

TEST_F(DeviceFaults, StallInTheHandlerOfAFailedConnectIsCounted) {
  Signal go_on;
  const Host host(Waiting::event, {.stall_after = milliseconds(200)});
  const std::string nobody = [&] {
    const Host gone(Waiting::event);
    return gone.echo().address();
  }();
  const std::uint64_t before = host.transport.stats().pollers[0].stalls;
  const Connection connection =
      host.transport.start_connect(nobody, {.on_close = [&](Connection&, const Error&) { go_on.wait(); }});
  EXPECT_TRUE(comes_true([&] { return host.transport.stats().pollers[0].stalls > before; }));
  go_on.raise();
}

}  // namespace
}  // namespace cqpoll::test
