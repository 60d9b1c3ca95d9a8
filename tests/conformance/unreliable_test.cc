// UD and UC queue pairs.
#include <algorithm>

#include "tests/conformance/verbs_fixture.h"

namespace cqpoll::test {
namespace {

constexpr std::size_t kHeader = sizeof(ibv_grh);

struct Datagrams : VerbsTest {
  Send to_b(std::size_t length, std::uint32_t qkey = kQkey) const {
    return {.local = {source.sge(0, length)}, .to = {ah.get(), pair.b.address().qp_number, qkey}};
  }

  Ah ah = device.make_ah();
  Pair pair{device, {.type = IBV_QPT_UD}, {.type = IBV_QPT_UD}};
};
using MisuseDatagrams = Datagrams;

TEST_F(Datagrams, ArriveBehindAHeaderAndNameTheirSender) {
  pair.b.receive({7, {sink.sge(0, 10), sink.sge(10, 1000)}});
  Send request = to_b(500);
  request.opcode = IBV_WR_SEND_WITH_IMM;
  request.immediate = 99;
  ASSERT_EQ(pair.a.run(request), IBV_WC_SUCCESS);
  const ibv_wc wc = next_completion(pair.b.recv_cq());
  ASSERT_EQ(wc.status, IBV_WC_SUCCESS);
  EXPECT_EQ(wc.wr_id, 7U);
  EXPECT_EQ(wc.byte_len, kHeader + 500);
  EXPECT_EQ(wc.src_qp, pair.a.address().qp_number);
  EXPECT_EQ(wc.wc_flags & (IBV_WC_GRH | IBV_WC_WITH_IMM), unsigned{IBV_WC_GRH | IBV_WC_WITH_IMM});
  EXPECT_EQ(wc.imm_data, 99U);
  EXPECT_EQ(sink.bytes(kHeader, 500), source.bytes(0, 500));
}

TEST_F(Datagrams, CanBeAnsweredFromTheirCompletion) {
  pair.b.receive({1, {sink.sge(0, 100)}});
  ASSERT_EQ(pair.a.run(to_b(8)), IBV_WC_SUCCESS);
  ibv_wc wc = next_completion(pair.b.recv_cq());
  const Ah back(ibv_create_ah_from_wc(device.pd(), &wc, reinterpret_cast<ibv_grh*>(sink.data()), kPort));
  ASSERT_TRUE(back);
  pair.a.receive({2, {sink.sge(100, 100)}});
  ASSERT_EQ(pair.b.run({.local = {source.sge(0, 8)}, .to = {back.get(), wc.src_qp, kQkey}}), IBV_WC_SUCCESS);
  EXPECT_TRUE(completes(pair.a.recv_cq(), 2));
}

TEST_F(Datagrams, OverIpv6NameTheirSenderInTheHeader) {
  ibv_ah_attr way{.grh = {.sgid_index = 0, .hop_limit = 1}, .is_global = 1, .port_num = kPort};
  ASSERT_EQ(ibv_query_gid(device.context(), kPort, 0, &way.grh.dgid), 0);
  ah.reset(ibv_create_ah(device.pd(), &way));
  ASSERT_TRUE(ah);
  pair.b.receive({1, {sink.sge(0, 100)}});
  ASSERT_EQ(pair.a.run(to_b(8)), IBV_WC_SUCCESS);
  ibv_wc wc = next_completion(pair.b.recv_cq());
  ibv_ah_attr back{};
  ASSERT_EQ(ibv_init_ah_from_wc(device.context(), kPort, &wc, reinterpret_cast<ibv_grh*>(sink.data()), &back), 0);
  EXPECT_EQ(back.grh.sgid_index, 0);
  EXPECT_TRUE(std::ranges::equal(back.grh.dgid.raw, way.grh.dgid.raw));
}

TEST_F(Datagrams, WithTheWrongQkeyAreDroppedAndTheHighBitMeansTheSendersOwn) {
  pair.b.receive({1, {sink.sge()}});
  ASSERT_EQ(pair.a.run(to_b(1, kQkey + 1)), IBV_WC_SUCCESS);
  ASSERT_EQ(pair.a.run(to_b(2, 1U << 31)), IBV_WC_SUCCESS);
  EXPECT_EQ(next_completion(pair.b.recv_cq()).byte_len, kHeader + 2);
}

TEST_F(Datagrams, ThatFindNoReceiveAreDropped) {
  ASSERT_EQ(pair.a.run(to_b(1)), IBV_WC_SUCCESS);
  EXPECT_FALSE(try_completion(pair.b.recv_cq(), kBriefly));
  pair.b.receive({1, {sink.sge()}});
  ASSERT_EQ(pair.a.run(to_b(2)), IBV_WC_SUCCESS);
  EXPECT_EQ(next_completion(pair.b.recv_cq()).byte_len, kHeader + 2);
}

TEST_F(Datagrams, ThatDoNotFitFailTheReceive) {
  pair.b.receive({1, {sink.sge(0, kHeader + 9)}});
  ASSERT_EQ(pair.a.run(to_b(10)), IBV_WC_SUCCESS);
  EXPECT_TRUE(completes(pair.b.recv_cq(), 1, IBV_WC_LOC_LEN_ERR));
}

TEST_F(Datagrams, AboveTheMtuFailOnlyTheSendQueueWhichCanRecover) {
  pair.a.receive({1, {sink.sge(0, 100)}});
  ASSERT_EQ(pair.a.run(to_b(4097)), IBV_WC_LOC_LEN_ERR);
  EXPECT_EQ(pair.a.state(), IBV_QPS_SQE);
  EXPECT_EQ(pair.a.run(to_b(1)), IBV_WC_WR_FLUSH_ERR);
  ASSERT_EQ(pair.b.run({.to = {ah.get(), pair.a.address().qp_number, kQkey}}), IBV_WC_SUCCESS);
  EXPECT_TRUE(completes(pair.a.recv_cq(), 1));
  ASSERT_EQ(pair.a.try_modify({{.qp_state = IBV_QPS_RTS}, IBV_QP_STATE}), 0);
  EXPECT_EQ(pair.a.run(to_b(1)), IBV_WC_SUCCESS);
}

TEST_F(Datagrams, FromSeveralSendersShareAReceiveQueue) {
  const Srq srq = device.make_srq(4);
  Endpoint server(device, {.srq = srq.get(), .type = IBV_QPT_UD});
  server.connect({});
  for (Endpoint* sender : {&pair.a, &pair.b}) {
    post_receive(srq.get(), {1, {sink.sge()}});
    ASSERT_EQ(sender->run({.to = {ah.get(), server.address().qp_number, kQkey}}), IBV_WC_SUCCESS);
    EXPECT_EQ(next_completion(server.recv_cq()).src_qp, sender->address().qp_number);
  }
}

TEST_F(MisuseDatagrams, TakeNoOneSidedOperation) {
  Send request = to_b(8);
  request.opcode = IBV_WR_RDMA_WRITE;
  EXPECT_EQ(try_send(pair.a.qp(), {request}).error, EINVAL);
}

struct Unacknowledged : VerbsTest {
  Pair pair{device, {.type = IBV_QPT_UC}, {.type = IBV_QPT_UC}};
};
using MisuseUnacknowledged = Unacknowledged;

TEST_F(Unacknowledged, CarriesSendsAndWrites) {
  pair.b.receive({1, {sink.sge(0, 3000)}});
  pair.b.receive({2});
  ASSERT_EQ(pair.a.run({.local = {source.sge(0, 3000)}}), IBV_WC_SUCCESS);
  ASSERT_EQ(pair.a.run({IBV_WR_RDMA_WRITE_WITH_IMM, 0, {source.sge(3000, kSize - 3000)}, sink.remote(3000)}),
            IBV_WC_SUCCESS);
  EXPECT_TRUE(completes(pair.b.recv_cq(), 1));
  EXPECT_TRUE(completes(pair.b.recv_cq(), 2));
  EXPECT_EQ(sink.bytes(), source.bytes());
}

TEST_F(Unacknowledged, DropsWhatItCannotPlaceAndGoesOn) {
  ASSERT_EQ(pair.a.run({.local = {source.sge(0, 1)}}), IBV_WC_SUCCESS);
  ASSERT_EQ(pair.a.run({IBV_WR_RDMA_WRITE, 0, {source.sge(0, 8)}, {sink.remote().address, 0xdead}}), IBV_WC_SUCCESS);
  EXPECT_FALSE(try_completion(pair.b.recv_cq(), kBriefly));
  pair.b.receive({1, {sink.sge()}});
  ASSERT_EQ(pair.a.run({.local = {source.sge(0, 2)}}), IBV_WC_SUCCESS);
  EXPECT_EQ(next_completion(pair.b.recv_cq()).byte_len, 2U);
}

TEST_F(Unacknowledged, SendsSucceedWithThePeerGone) {
  pair.b.destroy_qp();
  EXPECT_EQ(pair.a.run({}), IBV_WC_SUCCESS);
}

TEST_F(MisuseUnacknowledged, TakesNoRead) {
  EXPECT_EQ(try_send(pair.a.qp(), {{IBV_WR_RDMA_READ, 0, {sink.sge()}, source.remote()}}).error, EINVAL);
}

}  // namespace
}  // namespace cqpoll::test
