// A poller driven by hand, one step at a time.
#include <poll.h>

#include <thread>

#include "tests/runtime/counting_source.h"
#include "tests/support/waiting.h"

namespace cqpoll::test {
namespace {

struct HandDrivenPoller : testing::Test {
  bool is_readable() const {
    pollfd wait{poller.descriptor(), POLLIN, 0};
    return ::poll(&wait, 1, 0) == 1;
  }

  Registration add(const std::shared_ptr<Source>& added) {
    Registration registration = handle.add(added);
    poller.poll_once();
    return registration;
  }

  Poller poller{{.batch = 8}};
  PollerHandle handle = poller.handle();
  std::shared_ptr<CountingSource> source = std::make_shared<CountingSource>();
};

TEST_F(HandDrivenPoller, BusySourceCannotStarveAnother) {
  const auto quiet = std::make_shared<CountingSource>();
  std::vector<std::size_t> batches;
  source->on_completions = quiet->on_completions = [&](std::size_t count) { batches.push_back(count); };
  const Registration first = add(source);
  const Registration second = add(quiet);
  source->complete(1'000'000);
  quiet->complete(3);
  EXPECT_EQ(poller.poll_once(), 11);
  EXPECT_EQ(batches, (std::vector<std::size_t>{8, 3}));
}

TEST_F(HandDrivenPoller, FloodOfTasksCannotStarveASource) {
  const Registration registration = add(source);
  int tasks_run = 0;
  int tasks_run_first = -1;
  source->on_completions = [&](std::size_t) { tasks_run_first = tasks_run; };
  for (int i = 0; i < 10'000; ++i) handle.post([&, i] { EXPECT_EQ(tasks_run++, i); });
  source->complete();
  while (poller.poll_once() != 0) {
  }
  EXPECT_EQ(tasks_run, 10'000);
  EXPECT_GE(tasks_run_first, 0);
  EXPECT_LT(tasks_run_first, 1000);
}

TEST_F(HandDrivenPoller, CompletionBetweenThePollAndTheArmingIsNotSleptOn) {
  std::size_t handled = 0;
  source->on_completions = [&](std::size_t count) { handled += count; };
  source->before_arming = [&] { source->complete(); };
  const Registration registration = add(source);
  EXPECT_FALSE(poller.prepare_to_sleep());
  EXPECT_EQ(handled, 1);
}

TEST_F(HandDrivenPoller, TaskPostedWhileArmingIsNotSleptOn) {
  source->before_arming = [&] { std::thread([&] { handle.post([] {}); }).join(); };
  const Registration registration = add(source);
  EXPECT_FALSE(poller.prepare_to_sleep());
  EXPECT_EQ(poller.poll_once(), 1);
}

TEST_F(HandDrivenPoller, DescriptorWakesTheSleeperForEachKindOfWork) {
  const Registration registration = add(source);
  const std::function<void()> causes[] = {[&] { source->complete(); }, [&] { handle.post([] {}); },
                                          [&] { handle.request_stop(); }};
  for (const auto& cause : causes) {
    ASSERT_TRUE(poller.prepare_to_sleep());
    EXPECT_FALSE(is_readable());
    cause();
    EXPECT_TRUE(is_readable());
    EXPECT_EQ(poller.poll_once(), 1);
  }
  EXPECT_EQ(handle.state(), RunState::stopped);
  EXPECT_FALSE(poller.prepare_to_sleep());
}

TEST_F(HandDrivenPoller, SourceThatCannotWakeItIsRefusedUnlessItSpins) {
  source->has_descriptor = false;
  EXPECT_TRUE(says(error_of([&] { return handle.add(source); }), Errc::cannot_sleep, "use_polling"));
  Poller spinning({.use_polling = true});
  const Registration registration = spinning.handle().add(source);
  spinning.poll_once();
  EXPECT_FALSE(spinning.prepare_to_sleep());
}

TEST_F(HandDrivenPoller, RemoveFromTheSourcesOwnCallbackIsReportedAfterThatReturns) {
  Registration registration;
  bool removed = false;
  source->on_completions = [&](std::size_t) {
    registration.remove([&] { removed = true; });
    EXPECT_FALSE(removed);
  };
  registration = add(source);
  source->complete(100);
  poller.poll_once();
  const std::size_t drains = source->drains;
  poller.poll_once();
  EXPECT_TRUE(removed);
  EXPECT_EQ(source->drains, drains);
  EXPECT_EQ(source.use_count(), 1);
}

TEST_F(HandDrivenPoller, SourceRemovedByAnEarlierOneInTheSameTurnIsNotDrained) {
  const auto later = std::make_shared<CountingSource>();
  const Registration first = add(source);
  Registration second = add(later);
  source->on_completions = [&](std::size_t) { second = {}; };
  later->on_completions = [](std::size_t) { ADD_FAILURE() << "drained after its registration was destroyed"; };
  source->complete();
  later->complete();
  EXPECT_EQ(poller.poll_once(), 1);
}

TEST_F(HandDrivenPoller, StopRunsWhatItAcceptedAndRefusesTheRest) {
  bool ran = false;
  ASSERT_FALSE(handle.post([&] { ran = true; }));
  Registration registration = handle.add(source);
  handle.request_stop();
  EXPECT_EQ(handle.state(), RunState::stopping);
  EXPECT_EQ(handle.post([] { ADD_FAILURE() << "a refused task ran"; }), Errc::stopped);
  EXPECT_TRUE(says(error_of([&] { return handle.add(source); }), Errc::stopped, "has stopped"));
  poller.poll_once();
  EXPECT_TRUE(ran);
  EXPECT_EQ(source->stops, 1);
  EXPECT_EQ(handle.state(), RunState::stopped);
}

TEST(Handles, CallbackMayDestroyTheHandDrivenPollerThatRunsIt) {
  auto poller = std::make_unique<Poller>();
  const auto source = std::make_shared<CountingSource>();
  const Registration registration = poller->handle().add(source);
  poller->handle().post([&] { poller.reset(); });
  poller->poll_once();
  EXPECT_EQ(source->stops, 1);
}

TEST(Handles, OutliveTheirPoller) {
  auto poller = std::make_unique<Poller>();
  const PollerHandle handle = poller->handle();
  Registration registration = handle.add(std::make_shared<CountingSource>());
  poller.reset();

  int reports = 0;
  registration.remove([&] { ++reports; });
  registration.remove([&] { ++reports; });
  EXPECT_EQ(reports, 2);
  for (const PollerHandle& late : {handle, PollerHandle()}) {
    EXPECT_EQ(late.post([] {}), Errc::stopped);
    EXPECT_TRUE(late.synchronize());
    late.request_stop();
    EXPECT_EQ(late.state(), RunState::stopped);
  }
}

}  // namespace
}  // namespace cqpoll::test
