// Shared receive queues.
#include <cerrno>

#include "tests/conformance/verbs_fixture.h"

namespace cqpoll::test {
namespace {

struct SharedQueue : VerbsTest {
  static constexpr std::uint32_t kDepth = 15;

  ibv_srq_attr query() const {
    ibv_srq_attr attributes{};
    EXPECT_EQ(ibv_query_srq(srq.get(), &attributes), 0);
    return attributes;
  }

  int set_limit(std::uint32_t limit) const {
    ibv_srq_attr attributes{.max_wr = 0, .max_sge = 0, .srq_limit = limit};
    return ibv_modify_srq(srq.get(), &attributes, IBV_SRQ_LIMIT);
  }

  // Receive number i takes eight bytes at sink[8 * i].
  void post(std::size_t count) const {
    for (std::size_t id = 0; id < count; ++id) post_receive(srq.get(), {id, {sink.sge(8 * id, 8)}});
  }

  // Sends the bytes that belong in receive `id`, and checks that this receive took them on this connection.
  void expect_delivery(Pair& pair, std::size_t id) const {
    ASSERT_EQ(pair.a.run({.local = {source.sge(8 * id, 8)}}), IBV_WC_SUCCESS);
    const ibv_wc completion = next_completion(pair.b.recv_cq());
    ASSERT_EQ(completion.status, IBV_WC_SUCCESS);
    EXPECT_EQ(completion.wr_id, id);
    EXPECT_EQ(completion.qp_num, pair.b.qp()->qp_num);
    EXPECT_EQ(sink.word(8 * id), source.word(8 * id));
  }

  Srq srq = device.make_srq(kDepth, 2);
  Pair first{device, {}, {.srq = srq.get()}};
  Pair second{device, {}, {.srq = srq.get()}};
};

using MisuseSharedQueue = SharedQueue;

TEST_F(SharedQueue, StartsUnarmedWithAtLeastTheCapacityAsked) {
  EXPECT_GE(query().max_wr, kDepth);
  EXPECT_GE(query().max_sge, 2U);
  EXPECT_EQ(query().srq_limit, 0U);
  EXPECT_EQ(first.b.qp()->srq, srq.get());
}

TEST_F(SharedQueue, CannotExceedTheDeviceLimits) {
  const auto too_deep = static_cast<std::uint32_t>(device.limits().max_srq_wr) + 1;
  const auto too_wide = 4 * static_cast<std::uint32_t>(device.limits().max_srq_sge);
  for (const ibv_srq_attr& size : {ibv_srq_attr{too_deep, 1, 0}, ibv_srq_attr{1, too_wide, 0}}) {
    ibv_srq_init_attr init{nullptr, size};
    const Srq refused(ibv_create_srq(device.pd(), &init));
    EXPECT_EQ(errno, EINVAL);
    EXPECT_FALSE(refused);
  }
}

TEST_F(SharedQueue, ConnectionsTakeReceivesInTurnAndCompleteOnTheirOwnCqs) {
  post(6);
  for (std::size_t id = 0; id < 6; ++id) expect_delivery(id % 3 == 0 ? first : second, id);
}

TEST_F(SharedQueue, ReceiveCanScatter) {
  post_receive(srq.get(), {1, {sink.sge(5000, 10), sink.sge(0, 3000)}});
  ASSERT_EQ(first.a.run({.local = {source.sge(0, 3010)}}), IBV_WC_SUCCESS);
  ASSERT_TRUE(completes(first.b.recv_cq(), 1));
  EXPECT_EQ(sink.bytes(5000, 10), source.bytes(0, 10));
  EXPECT_EQ(sink.bytes(0, 3000), source.bytes(10, 3000));
}

TEST_F(SharedQueue, BuffersBelongToThePdOfTheSrqNotOfTheQp) {
  Pair foreign(device, {}, {.pd = device.add_pd(), .srq = srq.get()});
  post(1);
  expect_delivery(foreign, 0);
}

TEST_F(MisuseSharedQueue, AttachedQpTakesNoReceivesOfItsOwn) {
  EXPECT_NE(try_receive(first.b.qp(), {{1, {sink.sge()}}}).error, 0);
}

TEST_F(MisuseSharedQueue, ListStopsAtTheRequestWithTooManySges) {
  const Receive too_wide{7, std::vector(query().max_sge + 1, sink.sge(0, 1))};
  const PostResult result = try_receive(srq.get(), {{0, {sink.sge(0, 8)}}, too_wide, {.id = 8}});
  EXPECT_EQ(result.error, EINVAL);
  EXPECT_EQ(result.bad_index, 1U);
  post_receive(srq.get(), {1, {sink.sge(8, 8)}});
  expect_delivery(first, 0);
  expect_delivery(first, 1);
}

TEST_F(SharedQueue, EmptyQueueMeansReceiverNotReady) {
  Pair hasty(device, {.rnr_retry = 0}, {.srq = srq.get()});
  EXPECT_EQ(hasty.a.run({}), IBV_WC_RNR_RETRY_EXC_ERR);
}

TEST_F(SharedQueue, RefillReleasesEveryWaitingSender) {
  first.a.send({.id = 1});
  second.a.send({.id = 2});
  ASSERT_FALSE(try_completion(first.a.send_cq(), kBriefly));
  post(2);
  EXPECT_TRUE(completes(first.a.send_cq(), 1));
  EXPECT_TRUE(completes(second.a.send_cq(), 2));
  EXPECT_NE(next_completion(first.b.recv_cq()).wr_id, next_completion(second.b.recv_cq()).wr_id);
}

TEST_F(SharedQueue, FailedOrDestroyedQpLeavesTheReceivesToTheOthers) {
  post(2);
  first.b.enter(IBV_QPS_ERR);
  expect_delivery(second, 0);
  EXPECT_FALSE(try_completion(first.b.recv_cq()));
  first.b.destroy_qp();
  expect_delivery(second, 1);
}

TEST_F(SharedQueue, OversizedMessageCostsOneReceiveAndOneConnection) {
  post(2);
  EXPECT_NE(first.a.run({.local = {source.sge(0, 9)}}), IBV_WC_SUCCESS);
  const ibv_wc completion = next_completion(first.b.recv_cq());
  EXPECT_EQ(completion.wr_id, 0U);
  EXPECT_NE(completion.status, IBV_WC_SUCCESS);
  EXPECT_TRUE(fails(first.b));
  expect_delivery(second, 1);
}

TEST_F(SharedQueue, LimitEventComesOnceWhenFewerThanTheLimitRemain) {
  post(5);
  ASSERT_EQ(set_limit(3), 0);
  expect_delivery(first, 0);
  expect_delivery(second, 1);
  EXPECT_FALSE(device.async_event(IBV_EVENT_SRQ_LIMIT_REACHED, kBriefly));
  EXPECT_EQ(query().srq_limit, 3U);

  expect_delivery(first, 2);
  const auto event = device.async_event(IBV_EVENT_SRQ_LIMIT_REACHED);
  ASSERT_TRUE(event);
  EXPECT_EQ(event->element.srq, srq.get());
  EXPECT_EQ(query().srq_limit, 0U);

  expect_delivery(first, 3);
  EXPECT_FALSE(device.async_event(IBV_EVENT_SRQ_LIMIT_REACHED, kBriefly));
}

TEST_F(SharedQueue, LimitCanBeArmedAgain) {
  post(4);
  for (std::uint32_t id = 0; id < 2; ++id) {
    ASSERT_EQ(set_limit(4 - id), 0);
    expect_delivery(first, id);
    ASSERT_TRUE(device.async_event(IBV_EVENT_SRQ_LIMIT_REACHED));
  }
}

TEST_F(SharedQueue, LimitAboveTheDepthIsRefused) {
  EXPECT_EQ(set_limit(query().max_wr + 1), EINVAL);
  EXPECT_EQ(query().srq_limit, 0U);
}

TEST_F(SharedQueue, QpMovedToErrorRaisesLastWqeReached) {
  post(1);
  first.b.enter(IBV_QPS_ERR);
  const auto event = device.async_event(IBV_EVENT_QP_LAST_WQE_REACHED);
  ASSERT_TRUE(event);
  EXPECT_EQ(event->element.qp, first.b.qp());
}

TEST_F(SharedQueue, QpThatFailsByItselfRaisesLastWqeReached) {
  ASSERT_EQ(first.b.run({IBV_WR_RDMA_WRITE, 1, {source.sge(0, 8)}, sink.remote(kSize)}), IBV_WC_REM_ACCESS_ERR);
  const auto event = device.async_event(IBV_EVENT_QP_LAST_WQE_REACHED);
  ASSERT_TRUE(event);
  EXPECT_EQ(event->element.qp, first.b.qp());
}

TEST_F(SharedQueue, QpWithItsOwnReceiveQueueRaisesNoLastWqeReached) {
  first.a.enter(IBV_QPS_ERR);
  EXPECT_FALSE(device.async_event(IBV_EVENT_QP_LAST_WQE_REACHED, kBriefly));
}

TEST_F(MisuseSharedQueue, FullQueueRefusesTheRestOfTheListUntilOneCompletes) {
  const Receive request{0, {sink.sge(0, 8)}};
  const PostResult result = try_receive(srq.get(), std::vector(std::size_t{4} * query().max_wr, request));
  ASSERT_EQ(result.error, ENOMEM);
  EXPECT_GE(result.bad_index, kDepth);
  expect_delivery(first, 0);
  EXPECT_EQ(try_receive(srq.get(), {request}).error, 0);
}

}  // namespace
}  // namespace cqpoll::test
