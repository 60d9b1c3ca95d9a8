#include <sched.h>

#include <set>
#include <thread>

#include "cqpoll/runtime.h"
#include "tests/runtime/counting_source.h"
#include "tests/support/waiting.h"
#include "tests/support/yields.h"

namespace cqpoll::test {
namespace {

std::set<int> cpus_of_this_thread() {
  cpu_set_t mask;
  EXPECT_EQ(::sched_getaffinity(0, sizeof(mask), &mask), 0);
  std::set<int> cpus;
  for (std::size_t cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &mask)) cpus.insert(static_cast<int>(cpu));
  }
  return cpus;
}

struct Group : testing::TestWithParam<Waiting> {
  PollerGroupOptions options = group_options(GetParam());
  std::shared_ptr<CountingSource> source = std::make_shared<CountingSource>();
};
IN_EVERY_WAITING_MODE(Group);

TEST_P(Group, NoWakeUpIsLost) {
  Signal handled;
  source->on_completions = [&](std::size_t) { handled.raise(); };
  PollerGroup group(options);
  const PollerHandle poller = group.pollers()[0];
  const Registration registration = poller.add(source);
  for (int round = 0; round < 1000; ++round) {
    source->complete();
    handled.wait();
    ASSERT_FALSE(poller.post([&] { handled.raise(); }));
    handled.wait();
  }
}

TEST(Yielding, SpinningPollerYieldsOnlyOnceItIsToldTo) {
  std::atomic<std::uint64_t> idle_turns{0};
  const PollerGroup group(
      {.poller = {.use_polling = true}, .pin = false, .hooks = {.on_idle = [&](std::size_t) { ++idle_turns; }}});
  const PollerHandle poller = group.pollers()[0];
  const std::uint64_t at_start = yields_of(poller);
  ASSERT_TRUE(comes_true([&, goal = idle_turns + 20] { return idle_turns > goal; }));
  EXPECT_EQ(yields_of(poller), at_start);
  poller.yield_when_idle();
  const std::uint64_t told = yields_of(poller);
  ASSERT_TRUE(comes_true([&, goal = idle_turns + 20] { return idle_turns > goal; }));
  EXPECT_GE(yields_of(poller) - told, 19);
}

TEST_P(Group, SleepsOnlyWhereItsModeAllows) {
  Signal settled;
  std::size_t idle_turns = 0;
  source->before_arming = [&] { settled.raise(); };
  options.hooks.on_idle = [&](std::size_t) {
    if (options.poller.use_polling && ++idle_turns == 2000) settled.raise();
  };
  PollerGroup group(options);
  const Registration registration = group.pollers()[0].add(source);
  settled.wait();
  group.stop();
  EXPECT_EQ(source->arms == 0, GetParam() == Waiting::polling);
  if (GetParam() == Waiting::event) {
    EXPECT_LT(source->drains, 10);
  }
}

TEST_P(Group, HooksRunOnEachPinnedThread) {
  Mailbox<std::pair<std::size_t, std::set<int>>> started;
  std::atomic<int> stopped{0};
  options.pollers = 3;
  options.hooks.on_start = [&](std::size_t index) { started.put({index, cpus_of_this_thread()}); };
  options.hooks.on_stop = [&](std::size_t index) { stopped += 1 << index; };
  PollerGroup group(options);
  const std::set<int> allowed = cpus_of_this_thread();
  const std::vector<int> cpus = group.cpus();
  for (int i = 0; i < 3; ++i) {
    ASSERT_FALSE(started.empty());
    const auto [index, affinity] = started.take();
    EXPECT_EQ(affinity, std::set{cpus[index]});
    EXPECT_TRUE(allowed.contains(cpus[index]));
  }
  EXPECT_EQ(std::set(cpus.begin(), cpus.end()).size(), std::min<std::size_t>(3, allowed.size()));
  EXPECT_FALSE(group.stop());
  EXPECT_EQ(stopped, 0b111);
}

TEST_P(Group, RemoveDuringStopWaitsForTheRunningCallback) {
  Signal inside;
  Signal may_return;
  source->on_completions = [&](std::size_t) {
    inside.raise();
    may_return.wait();
  };
  PollerGroup group(options);
  Registration registration = group.pollers()[0].add(source);
  source->complete();
  inside.wait();
  group.request_stop();
  EXPECT_EQ(group.state(), RunState::stopping);

  Signal removed;
  registration.remove([&] { removed.raise(); });
  EXPECT_FALSE(removed.is_raised());
  may_return.raise();
  removed.wait();
  EXPECT_FALSE(group.stop());
}

TEST_P(Group, DestroyingARegistrationWaitsForTheRunningCallback) {
  Signal inside;
  std::atomic<bool> returned{false};
  source->on_completions = [&](std::size_t) {
    inside.raise();
    for (int i = 0; i < 1000; ++i) std::this_thread::yield();
    returned = true;
  };
  PollerGroup group(options);
  Registration registration = group.pollers()[0].add(source);
  source->complete();
  inside.wait();
  registration = {};
  EXPECT_TRUE(returned);
  EXPECT_EQ(source.use_count(), 1);
}

TEST_P(Group, EveryOpThatRacesAStopIsRefusedOrFinished) {
  PollerGroup group(options);
  for (int round = 0; round < 30; ++round) {
    group.start();
    const PollerHandle poller = group.pollers()[0];
    std::atomic<int> owed{0};
    Signal under_way;
    const auto hammer = [&] {
      for (int ops = 1; poller.state() != RunState::stopped; ++ops) {
        if (!poller.post([&] { --owed; })) ++owed;
        error_of([&] {
          poller.add(std::make_shared<CountingSource>()).remove([&] { --owed; });
          ++owed;
        });
        if (ops == round + 1) under_way.raise();
        std::this_thread::yield();
      }
    };
    std::thread first(hammer);
    std::thread second(hammer);
    under_way.wait();
    EXPECT_FALSE(group.stop());
    first.join();
    second.join();
    ASSERT_EQ(owed, 0);
  }
}

TEST_P(Group, StopIsIdempotentAndItCanStartAgain) {
  PollerGroup group(options);
  const PollerHandle old_poller = group.pollers()[0];
  Registration old_registration = old_poller.add(source);
  std::thread other([&] { EXPECT_FALSE(group.stop()); });
  EXPECT_FALSE(group.stop());
  other.join();
  EXPECT_EQ(group.state(), RunState::stopped);
  EXPECT_EQ(source->stops, 1);

  Signal handled;
  source->on_completions = [&](std::size_t) { handled.raise(); };
  group.start();
  group.start();
  EXPECT_EQ(old_poller.state(), RunState::stopped);
  const Registration registration = group.pollers()[0].add(source);
  old_registration = {};
  source->complete();
  handled.wait();
}

TEST_P(Group, CallbackMayStopOrDestroyItsOwnGroup) {
  const auto ended = std::make_shared<Signal>();
  options.hooks.on_stop = [ended](std::size_t) { ended->raise(); };
  auto group = std::make_unique<PollerGroup>(options);
  group->pollers()[0].post([&] { EXPECT_FALSE(group->stop()); });
  ended->wait();
  group->start();
  const PollerHandle poller = group->pollers()[0];
  poller.post([&] { group.reset(); });
  ended->wait();
  EXPECT_EQ(poller.state(), RunState::stopped);
}

TEST_P(Group, StopGivesUpOnACallbackThatIsStuck) {
  options.poller.stuck_timeout = std::chrono::milliseconds(20);
  PollerGroup group(options);
  const PollerHandle poller = group.pollers()[0];
  Blockade stuck(poller);
  EXPECT_FALSE(poller.synchronize());
  EXPECT_EQ(group.stop(), Errc::timed_out);
  stuck.release();
  while (group.state() != RunState::stopped) std::this_thread::yield();
  EXPECT_FALSE(group.stop());
}

TEST_P(Group, CallbackCannotStartAGroupAgain) {
  PollerGroup stopped(options);
  stopped.stop();
  Mailbox<Error> outcome;
  const PollerGroup running(options);
  running.pollers()[0].post([&] { outcome.put(error_of([&] { stopped.start(); })); });
  EXPECT_TRUE(says(outcome.take(), Errc::would_deadlock, "another thread"));
}

TEST(GroupOptions, ThreadThatCannotStartIsAnError) {
  pthread_attr_t usual;
  pthread_attr_t vast;
  ::pthread_getattr_default_np(&usual);
  ::pthread_attr_init(&vast);
  ::pthread_attr_setstacksize(&vast, std::size_t{1} << 60);
  ::pthread_setattr_default_np(&vast);
  const Error error = error_of([] { const PollerGroup group(PollerGroupOptions{.pollers = 2}); });
  ::pthread_setattr_default_np(&usual);
  for (pthread_attr_t* each : {&usual, &vast}) ::pthread_attr_destroy(each);
  EXPECT_TRUE(says(error, std::make_error_code(std::errc::resource_unavailable_try_again), "cannot start a poller"));
}

TEST(GroupOptions, ImpossibleOnesAreRefusedWithTheRemedy) {
  const auto refusal = [](const PollerGroupOptions& options) { return error_of([&] { PollerGroup group(options); }); };
  EXPECT_TRUE(says(refusal({.pollers = 0}), Errc::invalid_option, "from 1 to 1024"));
  EXPECT_TRUE(says(refusal({.poller = {.batch = 0}}), Errc::invalid_option, "at least 1"));
  EXPECT_TRUE(says(refusal({.cpus = {8000}}), Errc::invalid_option, "may use only"));
}

TEST(GroupOptions, UnpinnedPollersKeepEveryAllowedCpu) {
  Mailbox<std::set<int>> affinity;
  const PollerGroup group(
      {.pin = false, .hooks = {.on_start = [&](std::size_t) { affinity.put(cpus_of_this_thread()); }}});
  EXPECT_EQ(affinity.take(), cpus_of_this_thread());
  EXPECT_TRUE(group.cpus().empty());
}

TEST(Runtime, GroupsAreChosenByTagAndStopOnTheirOwn) {
  Runtime runtime({{{.tag = "storage"}, {.tag = "rpc", .pollers = 2}}});
  EXPECT_EQ(runtime.group("rpc").pollers().size(), 2);
  EXPECT_EQ(runtime.group().tag(), "storage");
  EXPECT_TRUE(says(error_of([&] { runtime.group("rcp"); }), Errc::invalid_option, "'storage', 'rpc'"));

  runtime.group("storage").stop();
  EXPECT_EQ(runtime.group("rpc").state(), RunState::running);
  EXPECT_FALSE(runtime.stop());
  EXPECT_EQ(runtime.background().state(), RunState::stopped);
  runtime.start();
  EXPECT_EQ(runtime.group("storage").state(), RunState::running);
  EXPECT_TRUE(says(error_of([] { Runtime twice({{{.tag = "a"}, {.tag = "a"}}}); }), Errc::invalid_option, "'a'"));
}

}  // namespace
}  // namespace cqpoll::test
