// The extended CQ, the ibv_wr_* interface, and resizing a CQ.
#include "tests/conformance/verbs_fixture.h"

namespace cqpoll::test {
namespace {

struct Builders : VerbsTest {
  void add_send(std::uint64_t id, const ibv_sge& sge) const {
    qp->wr_id = id;
    qp->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_send(qp);
    ibv_wr_set_sge(qp, sge.lkey, sge.addr, sge.length);
  }

  Pair pair{device, {.builders = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE}};
  ibv_qp_ex* qp = ibv_qp_to_qp_ex(pair.a.qp());
};
using MisuseBuilders = Builders;

TEST_F(Builders, PostInOrderAndCopyInlineDataAtOnce) {
  pair.b.receive({9, {sink.sge(100, 50)}});
  Bytes bytes = pattern(32, 7);
  ibv_wr_start(qp);
  qp->wr_id = 1;
  qp->wr_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE;  // Soft-RoCE needs the flag beside the setter
  ibv_wr_rdma_write(qp, sink.remote().rkey, sink.remote().address);
  ibv_wr_set_inline_data(qp, bytes.data(), bytes.size());
  bytes.assign(32, 0);
  add_send(2, source.sge(0, 50));
  ASSERT_EQ(ibv_wr_complete(qp), 0);
  EXPECT_TRUE(completes(pair.a.send_cq(), 1));
  EXPECT_TRUE(completes(pair.a.send_cq(), 2));
  EXPECT_TRUE(completes(pair.b.recv_cq(), 9));
  EXPECT_EQ(sink.bytes(0, 32), pattern(32, 7));
  EXPECT_EQ(sink.bytes(100, 50), source.bytes(0, 50));
}

TEST_F(Builders, AbortedRequestsNeverRun) {
  pair.b.receive({9, {sink.sge()}});
  ibv_wr_start(qp);
  add_send(1, source.sge(0, 1));
  ibv_wr_abort(qp);
  ibv_wr_start(qp);
  add_send(2, source.sge(0, 2));
  ASSERT_EQ(ibv_wr_complete(qp), 0);
  EXPECT_TRUE(completes(pair.a.send_cq(), 2));
  EXPECT_EQ(next_completion(pair.b.recv_cq()).byte_len, 2U);
}

TEST_F(Builders, AreOnlyForAQpThatAskedForThem) { EXPECT_EQ(ibv_qp_to_qp_ex(pair.b.qp()), nullptr); }

TEST_F(MisuseBuilders, OneBadRequestKeepsTheWholeBatchBack) {
  pair.b.receive({9, {sink.sge()}});
  ibv_wr_start(qp);
  add_send(1, source.sge(0, 1));
  ibv_wr_send(qp);
  ibv_wr_set_inline_data(qp, source.data(), kSize);
  EXPECT_NE(ibv_wr_complete(qp), 0);
  EXPECT_FALSE(try_completion(pair.b.recv_cq(), kBriefly));
}

using Queues = VerbsTest;

TEST_F(Queues, ExtendedOneGivesEachFieldByItsReader) {
  ibv_cq_init_attr_ex wanted{.cqe = 16, .wc_flags = IBV_WC_STANDARD_FLAGS};
  ibv_cq_ex* cq = ibv_create_cq_ex(device.context(), &wanted);
  ASSERT_NE(cq, nullptr);
  const Cq owner(ibv_cq_ex_to_cq(cq));
  Pair pair(device, {}, {.recv_cq = owner.get()});
  ibv_poll_cq_attr plain{};
  EXPECT_EQ(ibv_start_poll(cq, &plain), ENOENT);
  pair.b.receive({4, {sink.sge()}});
  ASSERT_EQ(pair.a.run({.opcode = IBV_WR_SEND_WITH_IMM, .local = {source.sge(0, 33)}, .immediate = 8}), IBV_WC_SUCCESS);
  ASSERT_TRUE(eventually([&] { return ibv_start_poll(cq, &plain) == 0; }));
  EXPECT_EQ(cq->wr_id, 4U);
  EXPECT_EQ(cq->status, IBV_WC_SUCCESS);
  EXPECT_EQ(ibv_wc_read_opcode(cq), IBV_WC_RECV);
  EXPECT_EQ(ibv_wc_read_byte_len(cq), 33U);
  EXPECT_EQ(ibv_wc_read_imm_data(cq), 8U);
  EXPECT_EQ(ibv_wc_read_qp_num(cq), pair.b.address().qp_number);
  EXPECT_EQ(ibv_next_poll(cq), ENOENT);
  ibv_end_poll(cq);
}

TEST_F(Queues, GrowUnderTrafficAndKeepTheirCompletions) {
  const Cq cq = device.make_cq(4);
  Pair pair(device, {}, {.cap = {1, 512, 1, 1, 0}, .recv_cq = cq.get()});
  std::uint64_t sent = 0;
  std::uint64_t polled = 0;
  for (const int size : {4, 40, 100, 300, 301, 8}) {
    if (size == 8) {
      EXPECT_EQ(ibv_resize_cq(cq.get(), 1), EINVAL);
    }
    while (sent - polled > 3) ASSERT_TRUE(completes(cq.get(), polled++));
    ASSERT_EQ(ibv_resize_cq(cq.get(), size), 0);
    ASSERT_GE(cq->cqe, size);
    while (size != 100 && sent - polled < static_cast<std::uint64_t>(size)) {  // one size is never used
      pair.b.receive({sent++});
      ASSERT_EQ(pair.a.run({}), IBV_WC_SUCCESS);
    }
  }
  while (polled < sent) ASSERT_TRUE(completes(cq.get(), polled++));
}

TEST(Rates, ConvertBothWays) {
  EXPECT_EQ(ibv_rate_to_mult(IBV_RATE_40_GBPS), 16);
  EXPECT_EQ(mult_to_ibv_rate(16), IBV_RATE_40_GBPS);
  EXPECT_EQ(mbps_to_ibv_rate(ibv_rate_to_mbps(IBV_RATE_100_GBPS)), IBV_RATE_100_GBPS);
  EXPECT_EQ(ibv_rate_to_mult(IBV_RATE_100_GBPS), -1);
  EXPECT_EQ(mult_to_ibv_rate(-1), IBV_RATE_MAX);
}

}  // namespace
}  // namespace cqpoll::test
