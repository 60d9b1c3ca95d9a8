#include "cqpoll/verbs_source.h"

#include "tests/conformance/verbs_fixture.h"
#include "tests/support/waiting.h"

namespace cqpoll::test {
namespace {

struct OwnQueue : testing::TestWithParam<Waiting> {
  Registration watch(ibv_cq* cq) {
    return group.pollers()[0].add(make_verbs_source(cq, [this](std::span<const ibv_wc> completions) {
      for (const ibv_wc& completion : completions) ids.put(completion.status == IBV_WC_SUCCESS ? completion.wr_id : 0);
    }));
  }

  Mailbox<std::uint64_t> ids;
  Device device;
  PollerGroup group{group_options(GetParam())};
};
IN_EVERY_WAITING_MODE(OwnQueue);

// Destroying a queue blocks while one of its events is unacknowledged, so the end of this test is a check too.
TEST_P(OwnQueue, TwoQueuesOnOneChannelLoseNothingAndCanBeDestroyed) {
  const Channel channel = device.make_channel();
  Pair pair(device, {.channel = channel.get()}, {.channel = channel.get()});
  const Registration sends = watch(pair.a.send_cq());
  const Registration receives = watch(pair.b.recv_cq());
  for (std::uint64_t id = 1; id <= 500; ++id) {
    pair.b.receive({.id = id});
    pair.a.send({.id = id});
    ASSERT_EQ(ids.take(), id);
    ASSERT_EQ(ids.take(), id);
  }
}

TEST_P(OwnQueue, NeedsAChannelUnlessThePollerSpins) {
  const Cq cq = device.make_cq(4);
  const Error error = error_of([&] { watch(cq.get()); });
  EXPECT_EQ(error.code(), GetParam() == Waiting::polling ? std::error_code() : Errc::cannot_sleep);
}

}  // namespace
}  // namespace cqpoll::test
