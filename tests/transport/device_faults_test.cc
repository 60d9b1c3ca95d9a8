// Fabrics and devices that fail, and completions that come at the worst time.
#include "tests/support/on_mock.h"

namespace cqpoll::test {
namespace {

using mock::Completions;
using std::chrono::milliseconds;

struct DeviceFaults : OnMock {
  DeviceFaults()
      : OnMock(
            {.machine = path_has("urma") ? "[device a]\napi = urma\n[device b]\napi = urma" : "[device a]\n[device b]",
             .chaos_seed = 11}) {}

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
  const Connection first = healthy.client.transport.connect(unreachable.address(), observer.handlers());
  const Connection second =
      healthy.client.transport.connect(unreachable.address(), observer.handlers());  // one for each poller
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
    for (int i = 0; i < count; ++i)
      EXPECT_EQ(observer.closed.take().code(), Errc::aborted);  // in time, though unflushed
    EXPECT_EQ(released, 0);
    fabric.release();
    EXPECT_TRUE(comes_true([&] { return released == count && fabric.live().qps == 0; }));
    while (!observer.opened.empty()) observer.opened.take();
  }
  EXPECT_EQ(pool_usage().in_use, pool_before);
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
  ASSERT_TRUE(comes_true([&] { return fabric.calls("post_send") >= posts + 8; })) << "they ping while they are stuck";
  for (const Connection& side : {peers.client, peers.server}) side.resume();
  peers.client.close();
  for (Observer* side : {&peers.at_client, &peers.at_server}) {
    EXPECT_EQ(side->next_text(), random_text(5000, 1));
    EXPECT_FALSE(side->closed.take());
  }
}

TEST_F(DeviceFaults, ReplyBetweenThePollAndTheArmingOfAnyQueueIsNotSleptOn) {
  const TransportOptions no_timers{.sq_size = 1000,
                                   .peer_timeout = std::chrono::hours(24)};  // and a queue fills at once
  const Host server(Waiting::polling, no_timers);
  const Host client(Waiting::event, no_timers);
  Mailbox<Connection> last_sender;
  const Listener listener = server.transport.listen(kAnyPort, [&](Connection& peer, Message message) {
    last_sender.put(peer);
    peer.send(std::move(message));
  });
  std::vector<Connection> connections;
  for (int i = 0; i < 5; ++i) connections.push_back(client.transport.connect(listener.address(), observer.handlers()));
  std::vector<Connection> far_ends;
  for (const Connection& connection : connections) {
    for (int i = 0; i < 2; ++i) connection.send(std::string(20'000, 'x'));  // until both windows have grown
    for (int i = 0; i < 2; ++i) observer.messages.take();
    last_sender.take();
    far_ends.push_back(last_sender.take());
  }
  const auto send_and_wait = [&](const Connection& far_end, const char* text) {
    const std::uint64_t posts = fabric.calls("post_send");
    far_end.send(text);
    EXPECT_TRUE(comes_true([&] { return fabric.calls("post_send") > posts; }));
    std::this_thread::sleep_for(milliseconds(5));  // only makes it likelier that chaos has let the request through
  };
  for (const Connection& far_end : far_ends) {
    Blockade awake(connections[0].poller());
    for (const Connection& each : far_ends) send_and_wait(each, "this uses up the arming");
    fabric.hold(Completions::receives);
    send_and_wait(far_end, "late");
    fabric.before_arm([this](ibv_cq*) { fabric.release(); });
    awake.release();
    for (std::size_t i = 0; i <= far_ends.size(); ++i) observer.messages.take();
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
    if (sends_never_complete)
      fabric.inject("fail:get_async_event,errno=EAGAIN,times=all");  // and so the port-up event is lost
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

TEST_F(DeviceFaults, SharedQueueThatTakesNoMoreBuffersFailsItsConnections) {
  Peers peers(Waiting::event, {}, {.buffer_size = 64 * 1024});  // so the server has fewer, and runs out first
  fabric.inject("fail:post_srq_recv,times=all");
  peers.client.send(random_text(2 << 20, 1));
  const Error error = peers.at_server.closed.take();
  EXPECT_TRUE(says(error, Errc::device_failure, "_post_"));
  EXPECT_FALSE(says(error, Errc::device_failure, "ulimit"));
  EXPECT_TRUE(peers.at_client.closed.take());
}

TEST_F(DeviceFaults, StallingHandlerIsCountedOnce) {
  Signal go_on;
  const Host host(Waiting::event, {.stall_after = milliseconds(200)});
  const Listener listener = host.transport.listen(kAnyPort, [&](Connection&, const Message&) { go_on.wait(); });
  const Connection connection = host.transport.connect(listener.address(), {});
  const std::uint64_t before = host.transport.stats().pollers[0].stalls;
  connection.send("block");
  EXPECT_TRUE(comes_true([&] { return host.transport.stats().pollers[0].stalls == before + 1; }));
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

// Sizes, windows, faults and endings at random.
TEST(Property, WhatArrivesIsAPrefixOfWhatWasSentAndAllOfItWithoutAnError) {
  for (std::uint32_t seed = 0; seed < (is_exhaustive() ? 600 : 40); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    std::mt19937 random(seed);
    const auto up_to_bits = [&](unsigned bits) { return random() % (std::size_t{1} << random() % (bits + 1)); };
    mock::TestFabric fabric({.chaos_seed = seed});
    const auto any_options = [&] {
      return AsGiven{{.backend = seed % 4 == 0 ? Backend::tcp : backend_under_test(),
                      .sq_size = 1 + up_to_bits(6),
                      .rq_size = 1 + up_to_bits(6),
                      .buffer_size = 128 + up_to_bits(14),
                      .max_sge = random() % 5,
                      .peer_timeout = milliseconds(1000),
                      .shared_receives = random() % 2 == 0}};
    };
    std::array<Observer, 2> heard;
    const Host client(any_options());
    const Host server(any_options());
    const Listener listener = server.listen(heard[1]);
    const std::array sides{client.transport.connect(listener.address(), heard[0].handlers()), heard[1].opened.take()};
    const std::array<std::string, 5> faults{"status:REM_OP_ERR", "status:LOC_PROT_ERR,on=recv", "fail:post_send",
                                            "fail:poll_cq", "blackhole"};
    if (random() % 2 == 0)
      fabric.inject(faults[random() % faults.size()] + ",nth=" + std::to_string(1 + up_to_bits(7)));

    std::array<std::vector<std::string>, 2> sent;
    for (auto left = random() % 60; left > 0; --left) {
      const std::size_t side = random() % 2;
      const std::string text = random_text(up_to_bits(15), static_cast<std::uint32_t>(left));
      if (!sides[side].send(text)) sent[side].push_back(text);
      if (random() % 50 == 0) random() % 3 == 0 ? sides[side].abort() : sides[side].close();
    }
    sides[random() % 2].close();
    const std::array errors{heard[0].closed.take(), heard[1].closed.take()};
    for (const std::size_t side : {0U, 1U}) {
      std::size_t count = 0;
      for (Observer& other = heard[1 - side]; !other.messages.empty(); ++count)
        ASSERT_TRUE(other.next_text() == sent[side].at(count));
      if (!errors[0] || !errors[1]) {
        EXPECT_EQ(count, sent[side].size());
      }
    }
    EXPECT_EQ(fabric.take_misuses(), std::vector<std::string>());
  }
}

}  // namespace
}  // namespace cqpoll::test
