// QP states: how to move between them, and what each does with work requests.
#include <cerrno>
#include <cstring>
#include <utility>

#include "tests/conformance/verbs_fixture.h"

namespace cqpoll::test {
namespace {

using Flush = VerbsTest;

struct StateMachine : VerbsTest {
  // A refused change must also leave the state alone.
  void expect_refused(const Transition& step) {
    const ibv_qp_state before = subject.state();
    EXPECT_EQ(subject.try_modify(step), EINVAL)
        << "from state " << before << " to " << step.attributes.qp_state << " with mask 0x" << std::hex << step.mask;
    EXPECT_EQ(subject.state(), before);
  }

  Transition step_to(ibv_qp_state state) const { return subject.transition(state, peer.address()); }

  void restart_in(ibv_qp_state state) {
    subject.enter(IBV_QPS_RESET);
    subject.connect(peer.address(), state);
  }

  Endpoint subject{device};
  Endpoint peer{device};
};

using MisuseStates = StateMachine;

TEST_F(MisuseStates, EachStepNeedsEveryRequiredAttribute) {
  for (const auto state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
    const Transition whole = step_to(state);
    for (int bit = 1; bit <= whole.mask; bit <<= 1) {
      if ((whole.mask & bit) != 0) expect_refused({whole.attributes, whole.mask & ~bit});
    }
    ASSERT_EQ(subject.try_modify(whole), 0);
    EXPECT_EQ(subject.state(), state);
    EXPECT_EQ(subject.qp()->state, state);
  }
}

TEST_F(MisuseStates, EachStepRefusesAttributesThatBelongElsewhere) {
  const std::vector<std::pair<ibv_qp_state, std::vector<int>>> forbidden = {
      {IBV_QPS_INIT, {IBV_QP_QKEY, IBV_QP_RQ_PSN, IBV_QP_SQ_PSN, IBV_QP_DEST_QPN, IBV_QP_MIN_RNR_TIMER}},
      {IBV_QPS_RTR, {IBV_QP_QKEY, IBV_QP_SQ_PSN, IBV_QP_TIMEOUT, IBV_QP_RETRY_CNT, IBV_QP_MAX_QP_RD_ATOMIC}},
      {IBV_QPS_RTS, {IBV_QP_QKEY, IBV_QP_RQ_PSN, IBV_QP_DEST_QPN, IBV_QP_PKEY_INDEX, IBV_QP_MAX_DEST_RD_ATOMIC}},
      {IBV_QPS_ERR, {IBV_QP_ACCESS_FLAGS, IBV_QP_TIMEOUT}},
      {IBV_QPS_RESET, {IBV_QP_ACCESS_FLAGS, IBV_QP_TIMEOUT}}};
  for (const auto& entry : forbidden) {
    const Transition step = step_to(entry.first);
    for (const int bit : entry.second) expect_refused({step.attributes, step.mask | bit});
    ASSERT_EQ(subject.try_modify(step), 0);
  }
}

TEST_F(StateMachine, EachStepTakesItsOptionalAttributes) {
  const std::pair<ibv_qp_state, int> optional[] = {{IBV_QPS_INIT, 0},
                                                   {IBV_QPS_INIT, 0},
                                                   {IBV_QPS_RTR, IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX},
                                                   {IBV_QPS_RTS, IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER}};
  for (const auto& entry : optional) {
    const Transition step = step_to(entry.first);
    EXPECT_EQ(subject.try_modify({step.attributes, step.mask | entry.second}), 0) << "to state " << entry.first;
  }
}

TEST_F(MisuseStates, StatesCannotBeSkippedOrRetraced) {
  const std::pair<ibv_qp_state, ibv_qp_state> illegal[] = {
      {IBV_QPS_RESET, IBV_QPS_RTR}, {IBV_QPS_RESET, IBV_QPS_RTS}, {IBV_QPS_INIT, IBV_QPS_RTS},
      {IBV_QPS_RTR, IBV_QPS_INIT},  {IBV_QPS_RTR, IBV_QPS_RTR},   {IBV_QPS_RTS, IBV_QPS_INIT},
      {IBV_QPS_RTS, IBV_QPS_RTR},   {IBV_QPS_RTS, IBV_QPS_SQE},   {IBV_QPS_ERR, IBV_QPS_INIT},
      {IBV_QPS_ERR, IBV_QPS_RTR},   {IBV_QPS_ERR, IBV_QPS_RTS}};
  for (const auto& move : illegal) {
    restart_in(move.first);
    expect_refused(step_to(move.second));
  }
}

TEST_F(StateMachine, ErrorAndResetCanBeEnteredFromEveryLaterState) {
  for (const auto from : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QPS_ERR}) {
    for (const auto to : {IBV_QPS_ERR, IBV_QPS_RESET}) {
      restart_in(from);
      EXPECT_EQ(subject.try_modify(step_to(to)), 0) << "from state " << from;
      EXPECT_EQ(subject.state(), to);
    }
  }
}

TEST_F(MisuseStates, PortOutsideTheDeviceIsRefused) {
  Transition step = step_to(IBV_QPS_INIT);
  step.attributes.port_num = static_cast<std::uint8_t>(device.limits().phys_port_cnt + 1);
  expect_refused(step);
}

TEST_F(MisuseStates, EthernetPathNeedsAGlobalRoute) {
  if (device.port().link_layer != IBV_LINK_LAYER_ETHERNET) GTEST_SKIP() << "InfiniBand can route by LID alone";
  restart_in(IBV_QPS_INIT);
  Transition step = step_to(IBV_QPS_RTR);
  step.attributes.ah_attr.is_global = 0;
  expect_refused(step);
}

TEST_F(StateMachine, QueryReturnsWhatWasSet) {
  Pair pair(device, {.signal_all = true,
                     .access = IBV_ACCESS_REMOTE_READ,
                     .mtu = IBV_MTU_512,
                     .timeout = 19,
                     .retry_count = 5,
                     .rnr_retry = 3,
                     .min_rnr_timer = 9,
                     .reads_in_flight = 2,
                     .first_psn = 1234});
  const int mask = step_to(IBV_QPS_INIT).mask | step_to(IBV_QPS_RTR).mask | step_to(IBV_QPS_RTS).mask | IBV_QP_CAP;
  ibv_qp_attr found{};
  ibv_qp_init_attr init{};
  ASSERT_EQ(ibv_query_qp(pair.a.qp(), &found, mask, &init), 0);
  EXPECT_EQ(found.qp_state, IBV_QPS_RTS);
  EXPECT_EQ(found.port_num, kPort);
  EXPECT_EQ(found.qp_access_flags & kRemoteAccess, IBV_ACCESS_REMOTE_READ);
  EXPECT_EQ(found.path_mtu, IBV_MTU_512);
  EXPECT_EQ(found.timeout, 19);
  EXPECT_EQ(found.retry_cnt, 5);
  EXPECT_EQ(found.rnr_retry, 3);
  EXPECT_EQ(found.min_rnr_timer, 9);
  EXPECT_EQ(found.max_rd_atomic, 2);
  EXPECT_EQ(found.max_dest_rd_atomic, 2);
  EXPECT_EQ(found.sq_psn, 1234U);
  EXPECT_EQ(found.rq_psn, pair.b.address().first_psn);
  EXPECT_EQ(found.dest_qp_num, pair.b.qp()->qp_num);
  EXPECT_EQ(found.ah_attr.grh.sgid_index, kGidIndex);
  EXPECT_EQ(std::memcmp(found.ah_attr.grh.dgid.raw, pair.b.address().gid.raw, sizeof(ibv_gid)), 0);
  EXPECT_GE(found.cap.max_send_wr, pair.a.granted().max_send_wr);
  EXPECT_EQ(init.qp_type, IBV_QPT_RC);
  EXPECT_EQ(init.send_cq, pair.a.send_cq());
  EXPECT_EQ(init.recv_cq, pair.a.recv_cq());
  EXPECT_EQ(init.srq, nullptr);
  EXPECT_NE(init.sq_sig_all, 0);
}

TEST_F(StateMachine, RightsCanBeGrantedOnALiveConnection) {
  Pair pair(device, {}, {.access = 0});
  Transition grant{.mask = IBV_QP_ACCESS_FLAGS};
  grant.attributes.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
  ASSERT_EQ(pair.b.try_modify(grant), 0);
  EXPECT_EQ(pair.b.state(), IBV_QPS_RTS);
  EXPECT_EQ(pair.a.run({.opcode = IBV_WR_RDMA_WRITE, .local = {source.sge()}, .remote = sink.remote()}),
            IBV_WC_SUCCESS);
}

TEST_F(MisuseStates, ReceiveIsRefusedInReset) { EXPECT_NE(try_receive(subject.qp(), {{.id = 1}}).error, 0); }

TEST_F(MisuseStates, SendIsRefusedBeforeReadyToSend) {
  for (const auto state : {IBV_QPS_RESET, IBV_QPS_INIT, IBV_QPS_RTR}) {
    restart_in(state);
    EXPECT_NE(try_send(subject.qp(), {{.local = {source.sge()}}}).error, 0) << "in state " << state;
  }
}

TEST_F(MisuseStates, PostInTheWrongStateNamesTheFirstRequestAsBad) {
  EXPECT_EQ(try_receive(subject.qp(), {{.id = 1}, {.id = 2}}).bad_index, 0U);
  EXPECT_EQ(try_send(subject.qp(), {{.id = 1}, {.id = 2}}).bad_index, 0U);
}

TEST_F(StateMachine, ReceivePostedInInitIsFilledInReadyToReceive) {
  subject.enter(IBV_QPS_INIT);
  subject.receive({.id = 1, .local = {sink.sge()}});
  subject.enter(IBV_QPS_RTR, peer.address());
  peer.connect(subject.address());
  EXPECT_EQ(peer.run({.local = {source.sge()}}), IBV_WC_SUCCESS);
  ASSERT_TRUE(completes(subject.recv_cq(), 1));
  EXPECT_EQ(sink.bytes(), source.bytes());
}

TEST_F(StateMachine, ResetDropsPostedRequestsWithoutCompletingThem) {
  subject.connect(peer.address());
  subject.receive({.id = 1});
  subject.send({.id = 2});  // stays queued, as the peer is not connected
  restart_in(IBV_QPS_RTS);
  subject.receive({.id = 3});
  subject.send({.id = 4});
  subject.enter(IBV_QPS_ERR);
  EXPECT_TRUE(completes(subject.recv_cq(), 3, IBV_WC_WR_FLUSH_ERR));
  EXPECT_TRUE(completes(subject.send_cq(), 4, IBV_WC_WR_FLUSH_ERR));
}

TEST_F(StateMachine, FailedQpServesANewPeerAfterReset) {
  Pair pair(device, {.rnr_retry = 0});
  ASSERT_EQ(pair.a.run({}), IBV_WC_RNR_RETRY_EXC_ERR);
  ASSERT_TRUE(fails(pair.a));
  pair.a.enter(IBV_QPS_RESET);
  pair.a.connect(peer.address());
  peer.connect(pair.a.address());
  peer.receive({.id = 1, .local = {sink.sge()}});
  EXPECT_EQ(pair.a.run({.id = 2, .local = {source.sge()}}), IBV_WC_SUCCESS);
  ASSERT_TRUE(completes(peer.recv_cq(), 1));
  EXPECT_EQ(sink.bytes(), source.bytes());
}

TEST_F(Flush, ErrorStateFlushesEachQueueInOrderSignalledOrNot) {
  Pair pair(device);
  for (std::uint64_t id = 0; id < 8; ++id) {
    pair.a.receive({.id = id, .local = {sink.sge()}});
    // The peer has no receive, so the sends stay queued.
    pair.a.send({.id = id, .local = {source.sge(0, 8)}, .flags = id % 2 == 0 ? 0U : unsigned{IBV_SEND_SIGNALED}});
  }
  pair.a.enter(IBV_QPS_ERR);
  for (ibv_cq* cq : {pair.a.send_cq(), pair.a.recv_cq()}) {
    for (std::uint64_t id = 0; id < 8; ++id) ASSERT_TRUE(completes(cq, id, IBV_WC_WR_FLUSH_ERR));
  }
}

TEST_F(Flush, OnlyTheFailedRequestCarriesTheCauseAndLaterOnesDoNotRun) {
  Pair pair(device);
  const auto write = [&](std::uint64_t id, std::size_t offset, unsigned flags) {
    return Send{IBV_WR_RDMA_WRITE, id, {source.sge(0, 8)}, sink.remote(offset), flags};
  };
  pair.a.receive({.id = 9});
  ASSERT_EQ(try_send(pair.a.qp(), {write(1, 0, IBV_SEND_SIGNALED), write(2, kSize, 0), write(3, 8, 0)}).error, 0);
  EXPECT_TRUE(completes(pair.a.send_cq(), 1));
  EXPECT_TRUE(completes(pair.a.send_cq(), 2, IBV_WC_REM_ACCESS_ERR));
  EXPECT_TRUE(completes(pair.a.send_cq(), 3, IBV_WC_WR_FLUSH_ERR));
  EXPECT_TRUE(completes(pair.a.recv_cq(), 9, IBV_WC_WR_FLUSH_ERR));
  EXPECT_EQ(sink.word(0), source.word());
  EXPECT_EQ(sink.word(8), 0U);
}

TEST_F(Flush, SendPostedAfterTheErrorIsFlushed) {
  Pair pair(device);
  pair.a.enter(IBV_QPS_ERR);
  EXPECT_EQ(pair.a.run({.id = 1, .local = {source.sge()}}), IBV_WC_WR_FLUSH_ERR);
}

TEST_F(Flush, ReceivePostedAfterTheErrorIsFlushed) {
  Pair pair(device);
  pair.a.receive({.id = 1});
  pair.a.enter(IBV_QPS_ERR);
  ASSERT_TRUE(completes(pair.a.recv_cq(), 1, IBV_WC_WR_FLUSH_ERR));
  // Let the first flush finish, so that it cannot be what picks up the next receive.
  ASSERT_FALSE(try_completion(pair.a.recv_cq(), kBriefly));
  pair.a.receive({.id = 2});
  EXPECT_TRUE(completes(pair.a.recv_cq(), 2, IBV_WC_WR_FLUSH_ERR));
}

TEST_F(Flush, IdlePeerLearnsNothingOfTheError) {
  Pair pair(device);
  pair.b.receive();
  pair.a.enter(IBV_QPS_ERR);
  pair.a.destroy_qp();
  EXPECT_FALSE(try_completion(pair.b.recv_cq(), kBriefly));
  EXPECT_EQ(pair.b.state(), IBV_QPS_RTS);
}

}  // namespace
}  // namespace cqpoll::test
