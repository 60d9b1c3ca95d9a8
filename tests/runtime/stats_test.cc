#include <thread>

#include "tests/runtime/counting_source.h"
#include "tests/support/waiting.h"

namespace cqpoll::test {
namespace {

using std::chrono::milliseconds;

TEST(PollerStats, CountBatchesBySizeAndSleeps) {
  Poller poller({.batch = 100});
  const auto source = std::make_shared<CountingSource>();
  const Registration registration = poller.handle().add(source);
  for (const std::size_t count : {0U, 1U, 2U, 3U, 4U, 64U, 65U}) {
    source->complete(count);
    poller.poll_once();
  }
  ASSERT_TRUE(poller.prepare_to_sleep());
  const PollerStats stats = poller.handle().stats();
  EXPECT_EQ(stats.batches, (std::array<std::uint64_t, 8>{1, 1, 2, 0, 0, 0, 1, 1}));
  EXPECT_EQ(stats.completions, 139U);
  EXPECT_EQ(stats.sleeps, 1U);
  EXPECT_EQ(PollerHandle().stats().completions, 0U);
}

struct PollerTimes : testing::TestWithParam<Waiting> {};

TEST_P(PollerTimes, GrowWhileItIsIdleAndWhileItWorksAndAddUpToNoMoreThanItsLife) {
  const auto start = std::chrono::steady_clock::now();
  const PollerGroup group(group_options(GetParam()));
  const PollerHandle poller = group.pollers()[0];
  const auto idle = GetParam() == Waiting::polling ? &PollerStats::spinning : &PollerStats::asleep;
  ASSERT_TRUE(comes_true([&] { return poller.stats().*idle > milliseconds(5); }));

  const PollerStats before = poller.stats();
  poller.post([] { std::this_thread::sleep_for(milliseconds(50)); });
  ASSERT_TRUE(comes_true([&] { return poller.stats().busy - before.busy > milliseconds(25); }));
  const PollerStats after = poller.stats();
  EXPECT_LE(after.busy + after.spinning + after.asleep, std::chrono::steady_clock::now() - start);
  EXPECT_EQ(after.sleeps == 0, GetParam() == Waiting::polling);
}

INSTANTIATE_TEST_SUITE_P(Modes, PollerTimes, testing::Values(Waiting::polling, Waiting::event, Waiting::adaptive),
                         name_of_mode);

}  // namespace
}  // namespace cqpoll::test
