// Each sentence of strict mode, and the legal code beside it that must stay unreported.
#include "tests/mock/instrumented.h"

namespace cqpoll::test {
namespace {

using Diagnosis = Instrumented;

TEST_F(Diagnosis, PostToADestroyedQp) {
  Pair pair(device);
  ibv_qp* stale = pair.a.qp();
  pair.a.destroy_qp();
  EXPECT_EQ(try_send(stale, {write()}).error, EINVAL);
  EXPECT_TRUE(diagnosed({"ibv_post_send on QP 0x", "destroyed"}));
}

TEST_F(Diagnosis, PollOfADestroyedCqAndASecondDestroy) {
  ibv_cq* stale = device.make_cq(4).release();
  ASSERT_EQ(ibv_destroy_cq(stale), 0);
  ibv_wc completion{};
  EXPECT_LT(ibv_poll_cq(stale, 1, &completion), 0);
  EXPECT_TRUE(diagnosed({"ibv_poll_cq on CQ", "destroyed"}));
  EXPECT_EQ(ibv_destroy_cq(stale), EINVAL);
  EXPECT_TRUE(diagnosed({"ibv_destroy_cq on CQ", "destroyed"}));
}

TEST_F(Diagnosis, DestroyedObjectGivenAsAnArgument) {
  ibv_comp_channel* stale = device.make_channel().release();
  ASSERT_EQ(ibv_destroy_comp_channel(stale), 0);
  EXPECT_EQ(ibv_create_cq(device.context(), 4, nullptr, stale, 0), nullptr);
  EXPECT_TRUE(diagnosed({"ibv_create_cq on mock0", "channel", "destroyed"}));
}

TEST_F(Diagnosis, ObjectOfAClosedDevice) {
  ibv_context* context = ibv_open_device(device.context()->device);
  ibv_pd* stale = ibv_alloc_pd(context);
  ASSERT_EQ(ibv_close_device(context), 0);
  EXPECT_EQ(ibv_dealloc_pd(stale), EINVAL);
  EXPECT_TRUE(diagnosed({"ibv_dealloc_pd on PD", "device closed"}));
}

TEST_F(Diagnosis, SendBufferChangedBeforeItsCompletionIsPolled) {
  Pair pair(device);
  pair.a.send(write(7));
  ASSERT_TRUE(has_arrived());
  source.data()[63] ^= 1;
  EXPECT_TRUE(completes(pair.a.send_cq(), 7));
  EXPECT_TRUE(diagnosed({"ibv_post_send on QP 0x", "wr_id 7", "changed before its completion"}));
}

TEST_F(Diagnosis, UnsignalledSendOwnsItsBufferUntilALaterCompletion) {
  Pair pair(device);
  Send unsignalled = write(1);
  unsignalled.flags = 0;
  pair.a.send(unsignalled);
  ASSERT_TRUE(has_arrived());
  source.data()[0] ^= 1;
  EXPECT_EQ(pair.a.run({.opcode = IBV_WR_RDMA_WRITE}), IBV_WC_SUCCESS);
  EXPECT_TRUE(diagnosed({"wr_id 1", "changed"}));
}

TEST_F(Diagnosis, InlineOrCompletedBufferMayChange) {
  Pair pair(device);
  ASSERT_EQ(pair.a.run(write()), IBV_WC_SUCCESS);
  Send copied = write(1);
  copied.flags |= IBV_SEND_INLINE;
  pair.a.send(copied);
  source.data()[0] ^= 1;
  EXPECT_TRUE(completes(pair.a.send_cq(), 1));
  EXPECT_TRUE(fabric.take_misuses().empty());
}

TEST_F(Diagnosis, MemoryDeregisteredUnderASend) {
  Pair pair(device);
  pair.a.send(write(3));
  ASSERT_TRUE(has_arrived());
  source.deregister();
  EXPECT_TRUE(diagnosed({"ibv_dereg_mr on MR 0x", "wr_id 3", "posted to QP 0x"}));
}

TEST_F(Diagnosis, MemoryDeregisteredUnderAReceive) {
  const Srq srq = device.make_srq(4);
  post_receive(srq.get(), {9, {sink.sge()}});
  sink.deregister();
  EXPECT_TRUE(diagnosed({"ibv_dereg_mr on MR 0x", "wr_id 9", "a posted receive"}));
}

TEST_F(Diagnosis, MemoryMayGoOnceItsQueueIsDestroyed) {
  Pair pair(device);
  pair.a.receive({1, {source.sge()}});
  pair.a.send(write());
  pair.a.destroy_qp();
  source.deregister();
  EXPECT_TRUE(fabric.take_misuses().empty());
}

TEST_F(Diagnosis, BadLocalKey) {
  Pair pair(device);
  Send request = write(5);
  ++request.local[0].lkey;
  EXPECT_EQ(pair.a.run(request), IBV_WC_LOC_PROT_ERR);
  EXPECT_TRUE(diagnosed({"ibv_post_send on QP 0x", "wr_id 5", "lkey"}));
}

// The bug that hangs a destroy: an event acknowledged against the wrong queue.
TEST_F(Diagnosis, EventThatIsNeverAcknowledged) {
  const Channel channel = device.make_channel();
  {
    Pair pair(device, {.channel = channel.get()});
    ASSERT_EQ(ibv_req_notify_cq(pair.a.send_cq(), 0), 0);
    pair.a.send(write());
    ibv_cq* cq = nullptr;
    void* cq_context = nullptr;
    ASSERT_TRUE(readable(channel->fd));
    ASSERT_EQ(ibv_get_cq_event(channel.get(), &cq, &cq_context), 0);
    ibv_ack_cq_events(pair.a.recv_cq(), 1);
    EXPECT_TRUE(diagnosed({"ibv_ack_cq_events on CQ", "more events than were read"}));
  }
  EXPECT_TRUE(diagnosed({"ibv_destroy_cq on CQ", "1 of its events", "never acknowledged"}));
}

TEST_F(Diagnosis, AsyncEventThatIsNeverAcknowledged) {
  const Srq srq = device.make_srq(4);
  Pair pair(device, {.srq = srq.get()});
  pair.a.enter(IBV_QPS_ERR);
  ibv_async_event event{};
  ASSERT_TRUE(readable(device.context()->async_fd));
  ASSERT_EQ(ibv_get_async_event(device.context(), &event), 0);
  pair.a.destroy_qp();
  EXPECT_TRUE(diagnosed({"ibv_destroy_qp on QP 0x", "never acknowledged"}));
}

TEST_F(Diagnosis, WorkQueueOverflow) {
  Pair pair(device, {.cap = {.max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1}});
  EXPECT_EQ(try_send(pair.a.qp(), {write(1), write(2)}).bad_index, 1U);
  EXPECT_TRUE(diagnosed({"ibv_post_send on QP 0x", "wr_id 2", "overflows its max_send_wr of 1"}));
  EXPECT_EQ(try_receive(pair.a.qp(), {{3}, {4}}).bad_index, 1U);
  EXPECT_TRUE(diagnosed({"ibv_post_recv on QP 0x", "wr_id 4", "overflows its max_recv_wr of 1"}));
  const Srq srq = device.make_srq(1);
  EXPECT_EQ(try_receive(srq.get(), {{5}, {6}}).bad_index, 1U);
  EXPECT_TRUE(diagnosed({"ibv_post_srq_recv on SRQ", "wr_id 6", "overflows its max_wr of 1"}));
}

TEST_F(Diagnosis, CompletionQueueOverrun) {
  const Cq small = device.make_cq(2);
  Pair pair(device, {.send_cq = small.get()});
  ASSERT_EQ(try_send(pair.a.qp(), {write(), write(), write()}).error, 0);
  ASSERT_TRUE(device.async_event(IBV_EVENT_CQ_ERR));
  EXPECT_TRUE(diagnosed({"CQ", "more than its 2 completions", "overruns"}));
}

TEST_F(Diagnosis, EarlyDestroyAndWrongState) {
  Endpoint endpoint(device);
  EXPECT_EQ(ibv_destroy_cq(endpoint.send_cq()), EBUSY);
  EXPECT_TRUE(diagnosed({"ibv_destroy_cq on CQ", "queue pairs still use it"}));
  Transition incomplete = endpoint.transition(IBV_QPS_INIT);
  incomplete.mask &= ~IBV_QP_PKEY_INDEX;
  EXPECT_EQ(endpoint.try_modify(incomplete), EINVAL);
  EXPECT_TRUE(diagnosed({"ibv_modify_qp on QP 0x", "from RESET to INIT also needs IBV_QP_PKEY_INDEX"}));
  EXPECT_EQ(try_send(endpoint.qp(), {write()}).error, EINVAL);
  EXPECT_TRUE(diagnosed({"ibv_post_send on QP 0x", "only in RESET"}));
}

TEST_F(Diagnosis, ProbingTheDevicesLimitsIsNoMisuse) {
  EXPECT_EQ(ibv_create_cq(device.context(), device.limits().max_cqe + 1, nullptr, nullptr, 0), nullptr);
  EXPECT_TRUE(fabric.take_misuses().empty());
}

}  // namespace
}  // namespace cqpoll::test
