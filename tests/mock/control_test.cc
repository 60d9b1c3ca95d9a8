// The control API, apart from its faults.
#include "tests/mock/instrumented.h"

namespace cqpoll::test {
namespace {

using Control = Instrumented;
using mock::Completions;

TEST_F(Control, HeldSendsLetReceivesPassAndKeepTheirSlots) {
  const Cq cq = device.make_cq(8);
  Pair pair(device, {.cap = {.max_send_wr = 1}, .send_cq = cq.get()}, {.recv_cq = cq.get()});
  fabric.hold(Completions::sends);
  pair.b.receive({2});
  pair.a.send({.id = 1});
  EXPECT_TRUE(completes(cq.get(), 2));
  EXPECT_FALSE(try_completion(cq.get(), kBriefly));
  EXPECT_EQ(try_send(pair.a.qp(), {{}}).error, ENOMEM);
  EXPECT_TRUE(diagnosed({"overflows"}));
  fabric.release();
  EXPECT_TRUE(completes(cq.get(), 1));
}

TEST_F(Control, HeldCompletionsRaiseTheirEventOnReleaseAndKeepTheirOrder) {
  const Channel channel = device.make_channel();
  Pair pair(device, {}, {.channel = channel.get()});
  ASSERT_EQ(ibv_req_notify_cq(pair.b.recv_cq(), 0), 0);
  fabric.hold(Completions::receives);
  for (std::uint64_t id = 1; id <= 3; ++id) {
    pair.b.receive({id});
    ASSERT_EQ(pair.a.run({}), IBV_WC_SUCCESS);
  }
  EXPECT_FALSE(readable(channel->fd, kBriefly));
  fabric.release(Completions::receives);
  EXPECT_EQ(cq_event(channel.get()), pair.b.recv_cq());
  for (std::uint64_t id = 1; id <= 3; ++id) EXPECT_TRUE(completes(pair.b.recv_cq(), id));
}

TEST_F(Control, CompletionFromTheHookFallsBetweenPollAndArm) {
  const Channel channel = device.make_channel();
  Pair pair(device, {}, {.channel = channel.get()});
  pair.b.receive({1});
  fabric.before_arm([&](ibv_cq* cq) {
    EXPECT_EQ(cq, pair.b.recv_cq());
    EXPECT_EQ(pair.a.run({}), IBV_WC_SUCCESS);
  });
  ASSERT_EQ(ibv_req_notify_cq(pair.b.recv_cq(), 0), 0);
  EXPECT_FALSE(readable(channel->fd, kBriefly));
  EXPECT_TRUE(try_completion(pair.b.recv_cq()));
}

TEST_F(Control, CountsLiveObjectsAndCalls) {
  const mock::LiveObjects before = fabric.live();
  EXPECT_EQ(before, (mock::LiveObjects{.contexts = 1, .pds = 1, .mrs = 2}));
  {
    const Channel channel = device.make_channel();
    const Srq srq = device.make_srq(1);
    Pair pair(device);
    EXPECT_EQ(fabric.live(), (mock::LiveObjects{1, 1, 2, 1, 4, 1, 2}));
    for (int i = 0; i < 3; ++i) pair.a.run(write());
  }
  EXPECT_EQ(fabric.live(), before);
  EXPECT_EQ(fabric.calls("ibv_post_send"), 3U);
  EXPECT_EQ(fabric.calls("reg_mr"), 2U);
  EXPECT_TRUE(mentions(refusal_of([&] { fabric.calls("ibv_send"); }), {"is not a verb"}));
}

TEST_F(Control, EachFabricIsPrivate) {
  fabric.inject("blackhole");
  {
    const mock::TestFabric inner;
    const Device other;
    EXPECT_EQ(Pair(other).a.run({.opcode = IBV_WR_RDMA_WRITE}), IBV_WC_SUCCESS);
    EXPECT_EQ(inner.live().contexts, 1U);
  }
  EXPECT_EQ(fabric.calls("ibv_post_send"), 0U);
  const Device again;
  EXPECT_EQ(fabric.live().contexts, 2U);
}

}  // namespace
}  // namespace cqpoll::test
