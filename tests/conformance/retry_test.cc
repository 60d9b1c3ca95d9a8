// Peers that are not ready, are gone, or disagree about the path.
#include "tests/conformance/verbs_fixture.h"

namespace cqpoll::test {
namespace {

using ReceiverNotReady = VerbsTest;
using PathMtu = VerbsTest;

struct SilentPeer : VerbsTest {
  // The peer's silence must show in the oldest request alone.
  void expect_retries_run_out(Endpoint& sender) const {
    const Send write{IBV_WR_RDMA_WRITE, 1, {source.sge(0, 8)}, sink.remote()};
    ASSERT_EQ(try_send(sender.qp(), {write, {.id = 2}}).error, 0);
    EXPECT_TRUE(completes(sender.send_cq(), 1, IBV_WC_RETRY_EXC_ERR));
    EXPECT_TRUE(completes(sender.send_cq(), 2, IBV_WC_WR_FLUSH_ERR));
    EXPECT_TRUE(fails(sender));
    EXPECT_EQ(sink.word(), 0U);
  }
};

TEST_F(ReceiverNotReady, FailsOnlyTheSenderOnceItsRetriesAreSpent) {
  for (const auto retries : {std::uint8_t{0}, std::uint8_t{3}}) {
    for (const auto opcode : {IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE_WITH_IMM}) {
      Pair pair(device, {.rnr_retry = retries});
      EXPECT_EQ(pair.a.run({opcode, 1, {source.sge(0, 8)}, sink.remote()}), IBV_WC_RNR_RETRY_EXC_ERR);
      EXPECT_TRUE(fails(pair.a));
      EXPECT_EQ(pair.b.state(), IBV_QPS_RTS);
    }
  }
}

TEST_F(ReceiverNotReady, SevenRetriesMeansUntilAReceiveIsPosted) {
  // The wait is far longer than seven of these timers.
  Pair pair(device, {.rnr_retry = 7}, {.min_rnr_timer = 1});
  pair.a.send({.id = 1, .local = {source.sge()}});
  ASSERT_FALSE(try_completion(pair.a.send_cq(), 2 * kBriefly));
  pair.b.receive({.id = 2, .local = {sink.sge()}});
  EXPECT_TRUE(completes(pair.a.send_cq(), 1));
  ASSERT_TRUE(completes(pair.b.recv_cq(), 2));
  EXPECT_EQ(sink.bytes(), source.bytes());
}

TEST_F(ReceiverNotReady, SenderWaitsAsLongAsTheReceiverAsks) {
  constexpr std::uint8_t kFortyMilliseconds = 24;
  Pair pair(device, {.rnr_retry = 3, .min_rnr_timer = 1}, {.min_rnr_timer = kFortyMilliseconds});
  const auto start = std::chrono::steady_clock::now();
  EXPECT_EQ(pair.a.run({}), IBV_WC_RNR_RETRY_EXC_ERR);
  // Three waits, less a margin for coarse timers.
  EXPECT_GE(std::chrono::steady_clock::now() - start, std::chrono::milliseconds(100));
}

TEST_F(ReceiverNotReady, LaterRequestsWaitBehindTheRefusedSend) {
  Pair pair(device);
  pair.a.send({.id = 1});
  pair.a.send({IBV_WR_RDMA_WRITE, 2, {source.sge(0, 8)}, sink.remote()});
  ASSERT_FALSE(try_completion(pair.a.send_cq(), kBriefly));
  EXPECT_EQ(sink.word(), 0U);
  pair.b.receive();
  EXPECT_TRUE(completes(pair.a.send_cq(), 1));
  ASSERT_TRUE(completes(pair.a.send_cq(), 2));
  EXPECT_EQ(sink.word(), source.word());
}

TEST_F(ReceiverNotReady, RetriedMessagesArriveOnceAndInOrder) {
  Pair pair(device);
  for (std::size_t i = 0; i < 8; ++i) pair.a.send({.id = i, .local = {source.sge(8 * i, 8)}});
  for (std::size_t i = 0; i < 8; ++i) {
    pair.b.receive({.id = i, .local = {sink.sge(8 * i, 8)}});
    ASSERT_TRUE(completes(pair.b.recv_cq(), i));
    ASSERT_TRUE(completes(pair.a.send_cq(), i));
  }
  EXPECT_EQ(sink.bytes(0, 64), source.bytes(0, 64));
}

TEST_F(SilentPeer, DestroyedPeerExhaustsTheRetries) {
  Pair pair(device, kImpatient);
  pair.b.destroy_qp();
  expect_retries_run_out(pair.a);
}

TEST_F(SilentPeer, PeerInErrorOrResetExhaustsTheRetries) {
  for (const auto state : {IBV_QPS_ERR, IBV_QPS_RESET}) {
    Pair pair(device, kImpatient);
    pair.b.enter(state);
    expect_retries_run_out(pair.a);
  }
}

TEST_F(SilentPeer, PeerThatNeverConnectsExhaustsTheRetries) {
  Endpoint sender(device, kImpatient);
  Endpoint peer(device);
  peer.enter(IBV_QPS_INIT);
  sender.connect(peer.address());
  expect_retries_run_out(sender);
  EXPECT_EQ(peer.state(), IBV_QPS_INIT);
}

TEST_F(SilentPeer, SevenTransportRetriesAreNotEndless) {
  Pair pair(device, {.timeout = 10, .retry_count = 7});
  pair.b.destroy_qp();
  expect_retries_run_out(pair.a);
}

TEST_F(SilentPeer, RetriesLastAtLeastTheirTimeouts) {
  constexpr std::uint8_t kTimeout = 13;
  constexpr std::uint8_t kRetries = 3;
  Pair pair(device, {.timeout = kTimeout, .retry_count = kRetries});
  pair.b.destroy_qp();
  const auto start = std::chrono::steady_clock::now();
  expect_retries_run_out(pair.a);
  // The first attempt's timeout is left out as a margin for coarse timers.
  EXPECT_GE(std::chrono::steady_clock::now() - start, kRetries * std::chrono::nanoseconds(4096 << kTimeout));
}

TEST_F(SilentPeer, TimeoutOfZeroWaitsForEver) {
  Pair pair(device, {.timeout = 0, .retry_count = 0});
  pair.b.destroy_qp();
  pair.a.send({.id = 1});
  ASSERT_FALSE(try_completion(pair.a.send_cq(), kBriefly));
  pair.a.enter(IBV_QPS_ERR);
  EXPECT_TRUE(completes(pair.a.send_cq(), 1, IBV_WC_WR_FLUSH_ERR));
}

TEST_F(SilentPeer, PeerThatConnectsInTimeGetsTheMessage) {
  Endpoint sender(device, {.timeout = 16});
  Endpoint peer(device);
  peer.enter(IBV_QPS_INIT);
  peer.receive({.id = 1, .local = {sink.sge()}});
  sender.connect(peer.address());
  sender.send({.id = 2, .local = {source.sge()}});
  ASSERT_FALSE(try_completion(peer.recv_cq(), kBriefly));
  peer.enter(IBV_QPS_RTR, sender.address());
  EXPECT_TRUE(completes(sender.send_cq(), 2));
  ASSERT_TRUE(completes(peer.recv_cq(), 1));
  EXPECT_EQ(sink.bytes(), source.bytes());
}

TEST_F(PathMtu, MismatchGoesUnnoticedWhileMessagesFitTheSmallerMtu) {
  Pair pair(device, {.mtu = IBV_MTU_1024}, {.mtu = IBV_MTU_512});
  for (Endpoint* writer : {&pair.a, &pair.b}) {
    EXPECT_EQ(writer->run({IBV_WR_RDMA_WRITE, 1, {source.sge(0, 512)}, sink.remote()}), IBV_WC_SUCCESS);
  }
}

// Every packet but the last must be exactly as long as the responder's MTU, so either direction fails.
TEST_F(PathMtu, MismatchMakesALongWriteAnInvalidRequest) {
  for (const auto writer : {&Pair::a, &Pair::b}) {
    Pair pair(device, {.mtu = IBV_MTU_1024}, {.mtu = IBV_MTU_512});
    EXPECT_EQ((pair.*writer).run({IBV_WR_RDMA_WRITE, 1, {source.sge()}, sink.remote()}), IBV_WC_REM_INV_REQ_ERR);
    EXPECT_TRUE(fails(pair.a));
    EXPECT_TRUE(fails(pair.b));
  }
}

TEST_F(PathMtu, MismatchMakesALongSendAnInvalidRequest) {
  Pair pair(device, {.mtu = IBV_MTU_1024}, {.mtu = IBV_MTU_512});
  pair.b.receive({.local = {sink.sge()}});
  EXPECT_EQ(pair.a.run({.local = {source.sge()}}), IBV_WC_REM_INV_REQ_ERR);
  EXPECT_NE(next_completion(pair.b.recv_cq()).status, IBV_WC_SUCCESS);
}

TEST_F(PathMtu, InvalidRequestThatUsesNoReceiveRaisesAnEventAtTheResponder) {
  Pair pair(device, {.mtu = IBV_MTU_1024}, {.mtu = IBV_MTU_512});
  ASSERT_EQ(pair.a.run({IBV_WR_RDMA_WRITE, 1, {source.sge()}, sink.remote()}), IBV_WC_REM_INV_REQ_ERR);
  const auto event = device.async_event(IBV_EVENT_QP_REQ_ERR);
  ASSERT_TRUE(event);
  EXPECT_EQ(event->element.qp, pair.b.qp());
}

}  // namespace
}  // namespace cqpoll::test
