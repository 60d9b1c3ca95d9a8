// The notices on which adapters rely: timers, a connection's on_release, and a listener's on_close.
#include "cqpoll/scope.h"
#include "tests/transport/peers.h"

namespace cqpoll::test {
namespace {

using std::chrono::hours;
using std::chrono::milliseconds;

struct Timers : testing::Test {
  auto reporting(int name) {
    return [this, name](std::error_code error) { calls.put({name, error}); };
  }
  // Returns once every timer that was due by now has been called.
  void wait_for_due_timers() {
    Signal called;
    const TimerHandle last = host->transport.start_timer({}, [&](std::error_code) { called.raise(); });
    called.wait();
  }

  using Call = std::pair<int, std::error_code>;
  Mailbox<Call> calls;
  std::optional<Host> host{Waiting::event};
};

TEST_F(Timers, HandlersRunOnTheBackgroundPollerInTheOrderOfTheirTimesAndNeverEarly) {
  const auto start = std::chrono::steady_clock::now();
  const TimerHandle never = host->transport.start_timer(std::chrono::nanoseconds::max(), reporting(0));
  Blockade until_all_are_started(host->runtime.background());
  const TimerHandle first = host->transport.start_timer(milliseconds(-5), reporting(1));
  TimerHandle second = host->transport.start_timer(milliseconds(30), [&](std::error_code error) {
    EXPECT_TRUE(host->runtime.background().is_current());
    EXPECT_GE(std::chrono::steady_clock::now() - start, milliseconds(30));
    calls.put({2, error});
  });
  until_all_are_started.release();
  EXPECT_EQ(calls.take(), Call(1, {}));
  EXPECT_EQ(calls.take(), Call(2, {}));
  EXPECT_FALSE(second.cancel());
  EXPECT_TRUE(calls.empty());
}

TEST_F(Timers, CancellingDestroysTheHandlerAndLeavesOtherTimersAlone) {
  const auto capture = std::make_shared<int>();
  Blockade until_they_are_due(host->runtime.background());
  TimerHandle cancelled = host->transport.start_timer({}, [capture, this](std::error_code) { calls.put({1, {}}); });
  TimerHandle replaced = host->transport.start_timer({}, reporting(2));
  static_cast<void>(host->transport.start_timer({}, reporting(3)));
  EXPECT_TRUE(cancelled.cancel());
  EXPECT_EQ(capture.use_count(), 1);
  EXPECT_FALSE(cancelled.cancel());
  replaced = host->transport.start_timer({}, reporting(4));
  until_they_are_due.release();
  wait_for_due_timers();
  EXPECT_EQ(calls.take(), Call(4, {}));
  host.reset();
  EXPECT_TRUE(calls.empty()) << "a cancelled timer reports no stop either";
}

TEST_F(Timers, CancelDoesNotWaitForAHandlerThatHasBegun) {
  Signal has_begun;
  Signal go_on;
  TimerHandle timer = host->transport.start_timer({}, [&](std::error_code) {
    has_begun.raise();
    go_on.wait();
  });
  has_begun.wait();
  EXPECT_FALSE(timer.cancel());
  go_on.raise();
  wait_for_due_timers();
}

TEST_F(Timers, EachHandlerIsEitherCancelledOrCalled) {
  std::atomic<int> called{0};
  int cancelled = 0;
  for (int round = 0; round < 2000; ++round) {
    TimerHandle timer = host->transport.start_timer({}, [&](std::error_code) { ++called; });
    if (round % 2 == 0) std::this_thread::yield();
    if (timer.cancel()) ++cancelled;
  }
  wait_for_due_timers();
  EXPECT_EQ(called + cancelled, 2000);
}

TEST_F(Timers, StopIsReportedToWaitingTimersAndToLaterOnes) {
  const TimerHandle waiting = host->transport.start_timer(hours(1), reporting(1));
  host->transport.call_after(hours(1), [&] { calls.put({2, {}}); });
  host->runtime.stop();
  ASSERT_FALSE(calls.empty());
  EXPECT_EQ(calls.take(), Call(1, Errc::stopped));
  const TimerHandle late = host->transport.start_timer(hours(1), reporting(3));
  ASSERT_FALSE(calls.empty());
  EXPECT_EQ(calls.take(), Call(3, Errc::stopped));
  host.reset();
  EXPECT_TRUE(calls.empty());
}

TEST_F(Timers, EndOfTheTransportIsReportedAsAStop) {
  TimerHandle timer = Transport(host->runtime, on_path_under_test({})).start_timer(hours(1), reporting(1));
  EXPECT_EQ(calls.take(), Call(1, Errc::stopped));
  EXPECT_FALSE(timer.cancel());
}

TEST_F(Timers, CallAfterRunsItsAction) {
  host->transport.call_after(milliseconds(1), [&] { calls.put({1, {}}); });
  EXPECT_EQ(calls.take(), Call(1, {}));
}

struct Notices : testing::Test {
  Handlers handlers() {
    return {.on_close = [this](Connection&, const Error&) { calls.put("on_close"); },
            .on_release = [this] { calls.put("on_release"); }};
  }
  Listener listen(const Transport& transport) {
    return transport.listen(kAnyPort, [](Connection&, Message) {}, {.on_close = [this] { calls.put("listener"); }});
  }
  // The stop would make any call that was still to come.
  void expect_only(std::initializer_list<std::string_view> expected) {
    for (const std::string_view call : expected) EXPECT_EQ(calls.take(), call);
    host.runtime.stop();
    EXPECT_TRUE(calls.empty());
  }

  Mailbox<std::string> calls;
  Host other{Waiting::event};
  Listener echo = other.echo();
  Host host{Waiting::event};
};

TEST_F(Notices, ReleaseFollowsOnClose) {
  const Connection connection = host.transport.connect(echo.address(), handlers());
  connection.close();
  expect_only({"on_close", "on_release"});
}

TEST_F(Notices, ReleaseFollowsAStop) {
  const Connection connection = host.transport.connect(echo.address(), handlers());
  host.runtime.stop();
  expect_only({"on_close", "on_release"});
}

TEST_F(Notices, ReleaseHasComeWhenTheLastHandleIsGone) {
  static_cast<void>(host.transport.connect(echo.address(), handlers()));
  EXPECT_FALSE(calls.empty());
  expect_only({"on_release"});
}

TEST_F(Notices, ReleaseComesWhenTheScopeCloses) {
  Connection kept;
  with_scope([&] { kept = host.transport.start_connect(echo.address(), handlers()); });
  expect_only({"on_release"});
}

TEST_F(Notices, ReleaseComesWhenTheListenerCloses) {
  const Listener listener = host.transport.listen(kAnyPort, [this](Connection&) {
    calls.put("on_accept");
    return handlers();
  });
  const Connection client = other.transport.connect(listener.address(), {});
  EXPECT_EQ(calls.take(), "on_accept");
  listener.close();
  expect_only({"on_release"});
}

TEST_F(Notices, FailedConnectIsReleasedOnlyIfTheCallReturned) {
  const std::string nobody = echo.address();
  echo.close();
  EXPECT_TRUE(error_of([&] { return host.transport.connect(nobody, handlers()); }));
  EXPECT_TRUE(error_of([&] { return host.transport.start_connect("no address", handlers()); }));
  const Connection connection = host.transport.start_connect(nobody, handlers());
  expect_only({"on_close", "on_release"});
}

TEST_F(Notices, ConnectThatGaveUpOnAStuckPollerCallsNoHandlerLater) {
  Poller undriven;
  const Transport stuck(host.runtime, {undriven.handle()}, on_path_under_test({}));
  const auto connect = [&] { return stuck.connect(echo.address(), handlers(), {.timeout = milliseconds(1)}); };
  EXPECT_EQ(error_of(connect).code(), Errc::timed_out);
  undriven.handle().request_stop();
  while (undriven.handle().state() != RunState::stopped) undriven.poll_once();
  expect_only({});
}

TEST_F(Notices, ListenerHasReportedItsCloseWhenThatReturns) {
  const Listener listener = listen(host.transport);
  host.runtime.background().synchronize();
  EXPECT_TRUE(calls.empty());
  listener.close();
  EXPECT_FALSE(calls.empty());
  listener.close();
  expect_only({"listener"});
}

TEST_F(Notices, ListenerReportsThatItsScopeHasClosed) {
  Listener kept;
  with_scope([&] { kept = listen(host.transport); });
  expect_only({"listener"});
}

TEST_F(Notices, ListenerWithOrWithoutAPortReportsAStop) {
  const Transport without_pollers(host.runtime, other.runtime.group().pollers(), on_path_under_test({}));
  const Listener with_port = listen(without_pollers);
  const Listener without_port =
      without_pollers.listen([](Connection&) { return Handlers{}; }, {.on_close = [this] { calls.put("listener"); }});
  host.runtime.stop();  // only its background poller serves these listeners
  expect_only({"listener", "listener"});
}

TEST_F(Notices, ListenerReportsOnlyTheStopOfItsLastPoller) {
  PollerGroup first(group_options(Waiting::event));
  PollerGroup second(group_options(Waiting::event));
  const Transport transport(host.runtime, {first.pollers()[0], second.pollers()[0]}, on_path_under_test({}));
  const Listener listener = listen(transport);
  first.stop();
  host.runtime.background().synchronize();
  EXPECT_TRUE(calls.empty());
  second.stop();
  expect_only({"listener"});
}

TEST_F(Notices, ListenerMayBeDestroyedInItsOwnNotice) {
  Listener listener;
  const auto destroy = [&] {
    listener = {};
    calls.put("listener");
  };
  listener = host.transport.listen(kAnyPort, [](Connection&, Message) {}, {.on_close = destroy});
  host.runtime.group().stop();
  expect_only({"listener"});
}

}  // namespace
}  // namespace cqpoll::test
