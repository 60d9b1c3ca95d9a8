// Keys, bounds, rights and lengths: the status on each side, and what becomes of the two QPs.
#include "tests/conformance/verbs_fixture.h"

namespace cqpoll::test {
namespace {

constexpr ibv_wr_opcode kOneSided[] = {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD,
                                       IBV_WR_ATOMIC_CMP_AND_SWP};

// Far from any key that a device has handed out, whichever bits it counts in.
constexpr std::uint32_t kKeyDamage = 0x5a5a'5a5a;

unsigned right_for(ibv_wr_opcode opcode) {
  if (opcode == IBV_WR_RDMA_WRITE) return IBV_ACCESS_REMOTE_WRITE;
  return opcode == IBV_WR_RDMA_READ ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_ATOMIC;
}

struct Protection : VerbsTest {
  // Eight bytes of work that would change a zeroed target, unless it is a READ.
  Send request(ibv_wr_opcode opcode, Remote target) const {
    const std::uint64_t operand = opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? 1 : 0;
    return {.opcode = opcode, .local = {source.sge(0, 8)}, .remote = target, .compare_add = operand, .swap = 1};
  }

  void expect_remote_access_error(const Send& denied) const {
    SCOPED_TRACE(testing::Message() << "opcode " << denied.opcode);
    Pair pair(device);
    pair.b.receive({.id = 1});
    EXPECT_EQ(pair.a.run(denied), IBV_WC_REM_ACCESS_ERR);
    EXPECT_TRUE(fails(pair.a));
    EXPECT_TRUE(fails(pair.b));
    EXPECT_TRUE(completes(pair.b.recv_cq(), 1, IBV_WC_WR_FLUSH_ERR));
  }

  // The message never leaves, so the peer is unharmed.
  void expect_gather_fails(const ibv_sge& piece, const std::function<bool(ibv_wc_status)>& is_expected) const {
    for (const auto opcode : {IBV_WR_SEND, IBV_WR_RDMA_WRITE}) {
      Pair pair(device);
      pair.b.receive({.local = {sink.sge()}});
      const ibv_wc_status status = pair.a.run({.opcode = opcode, .local = {piece}, .remote = sink.remote()});
      EXPECT_TRUE(is_expected(status)) << "opcode " << opcode << ": " << ibv_wc_status_str(status);
      EXPECT_TRUE(fails(pair.a));
      EXPECT_EQ(pair.b.state(), IBV_QPS_RTS);
      EXPECT_FALSE(try_completion(pair.b.recv_cq()));
    }
  }

  void expect_local_protection_error(const ibv_sge& piece) const {
    expect_gather_fails(piece, [](ibv_wc_status status) { return status == IBV_WC_LOC_PROT_ERR; });
  }

  struct Outcome {
    ibv_wc_status sender;
    ibv_wc_status receiver;
  };

  // Sends 64 bytes into a receive that cannot take them.
  Outcome send_into(const ibv_sge& piece) const {
    Pair pair(device);
    pair.b.receive({.id = 1, .local = {piece}});
    pair.b.receive({.id = 2, .local = {sink.sge()}});
    const ibv_wc_status sender = pair.a.run({.local = {source.sge(0, 64)}});
    const ibv_wc completion = next_completion(pair.b.recv_cq());
    EXPECT_EQ(completion.wr_id, 1U);
    EXPECT_EQ(completion.qp_num, pair.b.qp()->qp_num);
    EXPECT_TRUE(completes(pair.b.recv_cq(), 2, IBV_WC_WR_FLUSH_ERR));
    EXPECT_TRUE(fails(pair.a));
    EXPECT_TRUE(fails(pair.b));
    return {sender, completion.status};
  }

  std::vector<ibv_sge> with_bad_keys() {
    ibv_sge unknown = sink.sge(0, 64);
    unknown.lkey ^= kKeyDamage;
    return {unknown, device.add_buffer(64, {.pd = device.add_pd()}).sge()};
  }

  std::vector<ibv_sge> unwritable() {
    std::vector<ibv_sge> pieces = with_bad_keys();
    pieces.push_back(sink.sge(kSize - 63, 64));
    pieces.push_back(device.add_buffer(64, {.access = 0}).sge());
    return pieces;
  }
};

using MisuseLocalKey = Protection;
using MisuseStaleKey = Protection;

TEST_F(Protection, UnknownRemoteKeyIsARemoteAccessError) {
  const Remote target{sink.remote().address, sink.remote().rkey ^ kKeyDamage};
  for (const auto opcode : kOneSided) expect_remote_access_error(request(opcode, target));
  EXPECT_EQ(sink.word(), 0U);
}

TEST_F(Protection, RemoteKeyOfAnotherPdIsARemoteAccessError) {
  const Buffer& foreign = device.add_buffer(8, {.pd = device.add_pd()});
  for (const auto opcode : kOneSided) expect_remote_access_error(request(opcode, foreign.remote()));
  EXPECT_EQ(foreign.word(), 0U);
}

TEST_F(Protection, RemoteRangeMustLieWhollyInsideTheRegion) {
  // The rest of the page is mapped, so only the region's length can stop these.
  const Buffer& small = device.add_buffer(15);
  for (const auto opcode : kOneSided) {
    expect_remote_access_error(request(opcode, small.remote(8)));
    expect_remote_access_error(request(opcode, {small.remote().address - 8, small.remote().rkey}));
    expect_remote_access_error(request(opcode, {~std::uint64_t{7}, small.remote().rkey}));
  }
  EXPECT_EQ(small.word(8), 0U);
}

TEST_F(Protection, IovaRegionIsNotReachableByItsVirtualAddress) {
  const Buffer& renamed = device.add_buffer(8, {.iova = 0});
  const Remote by_pointer{reinterpret_cast<std::uintptr_t>(renamed.data()), renamed.remote().rkey};
  expect_remote_access_error(request(IBV_WR_RDMA_WRITE, by_pointer));
}

TEST_F(Protection, EachOperationNeedsItsOwnRightOnTheRegion) {
  for (const auto opcode : kOneSided) {
    const Buffer& closed = device.add_buffer(8, {.access = kFullAccess & ~right_for(opcode)});
    expect_remote_access_error(request(opcode, closed.remote()));
    EXPECT_EQ(closed.word(), 0U);
    const Buffer& open = device.add_buffer(8, {.access = IBV_ACCESS_LOCAL_WRITE | right_for(opcode)});
    EXPECT_EQ(Pair(device).a.run(request(opcode, open.remote())), IBV_WC_SUCCESS);
  }
}

TEST_F(Protection, EachOperationNeedsItsOwnRightOnTheRespondingQp) {
  for (const auto opcode : kOneSided) {
    Pair pair(device, {}, {.access = kRemoteAccess & ~right_for(opcode)});
    const ibv_wc_status status = pair.a.run(request(opcode, sink.remote()));
    // A responder may call this either a violation of rights or an operation that it does not support.
    EXPECT_TRUE(status == IBV_WC_REM_ACCESS_ERR || status == IBV_WC_REM_INV_REQ_ERR) << ibv_wc_status_str(status);
    EXPECT_TRUE(fails(pair.b));
    EXPECT_EQ(sink.word(), 0U);
  }
}

TEST_F(Protection, RemoteAccessErrorRaisesAnEventAtTheResponder) {
  Pair pair(device);
  ASSERT_EQ(pair.a.run(request(IBV_WR_RDMA_WRITE, sink.remote(kSize))), IBV_WC_REM_ACCESS_ERR);
  const auto event = device.async_event(IBV_EVENT_QP_ACCESS_ERR);
  ASSERT_TRUE(event);
  EXPECT_EQ(event->element.qp, pair.b.qp());
}

TEST_F(Protection, MisalignedAtomicIsAnInvalidRequest) {
  for (const auto opcode : {IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_ATOMIC_CMP_AND_SWP}) {
    Pair pair(device);
    EXPECT_EQ(pair.a.run(request(opcode, sink.remote(4))), IBV_WC_REM_INV_REQ_ERR);
    EXPECT_TRUE(fails(pair.b));
    EXPECT_EQ(sink.word(4), 0U);
  }
}

TEST_F(MisuseLocalKey, SendFromABadLocalKeyFailsOnlyTheSender) {
  for (const ibv_sge& piece : with_bad_keys()) {
    expect_gather_fails(piece, [](ibv_wc_status status) { return status != IBV_WC_SUCCESS; });
  }
}

TEST_F(MisuseLocalKey, SendFromABadLocalKeyIsALocalProtectionError) {
  for (const ibv_sge& piece : with_bad_keys()) expect_local_protection_error(piece);
}

TEST_F(MisuseLocalKey, SendFromBeyondTheRegionIsALocalProtectionError) {
  expect_local_protection_error(source.sge(kSize - 63, 64));
}

TEST_F(Protection, SendNeedsNoRightsOnItsRegionOrOnEitherQp) {
  Pair pair(device, {.access = 0}, {.access = 0});
  pair.b.receive({.local = {sink.sge()}});
  EXPECT_EQ(pair.a.run({.local = {device.add_buffer(64, {.access = 0}).sge()}}), IBV_WC_SUCCESS);
}

TEST_F(MisuseLocalKey, ReadIntoUnwritableMemoryIsALocalProtectionError) {
  for (const ibv_sge& piece : unwritable()) {
    Pair pair(device);
    EXPECT_EQ(pair.a.run({IBV_WR_RDMA_READ, 1, {piece}, source.remote()}), IBV_WC_LOC_PROT_ERR);
    EXPECT_TRUE(fails(pair.a));
  }
}

TEST_F(MisuseLocalKey, AtomicResultIntoUnwritableMemoryIsALocalProtectionError) {
  Pair pair(device);
  const Buffer& read_only = device.add_buffer(8, {.access = 0});
  EXPECT_EQ(pair.a.run({IBV_WR_ATOMIC_FETCH_AND_ADD, 1, {read_only.sge()}, source.remote()}), IBV_WC_LOC_PROT_ERR);
  EXPECT_EQ(read_only.word(), 0U);
}

TEST_F(Protection, UnwritableReceiveIsARemoteOperationErrorForTheSender) {
  for (const ibv_sge& piece : unwritable()) EXPECT_EQ(send_into(piece).sender, IBV_WC_REM_OP_ERR);
}

TEST_F(Protection, UnwritableReceiveIsALocalProtectionErrorForTheReceiver) {
  for (const ibv_sge& piece : unwritable()) EXPECT_EQ(send_into(piece).receiver, IBV_WC_LOC_PROT_ERR);
}

TEST_F(Protection, ShortReceiveFailsBothSidesAndIsNotOverrun) {
  const Outcome outcome = send_into(sink.sge(0, 63));
  EXPECT_NE(outcome.sender, IBV_WC_SUCCESS);
  EXPECT_NE(outcome.receiver, IBV_WC_SUCCESS);
  EXPECT_EQ(sink.word(63), 0U);
}

TEST_F(Protection, ShortReceiveIsALengthErrorAndAnInvalidRequest) {
  const Outcome outcome = send_into(sink.sge(0, 63));
  EXPECT_EQ(outcome.sender, IBV_WC_REM_INV_REQ_ERR);
  EXPECT_EQ(outcome.receiver, IBV_WC_LOC_LEN_ERR);
}

TEST_F(MisuseStaleKey, DeregistrationRevokesTheRemoteKey) {
  const Send write = request(IBV_WR_RDMA_WRITE, sink.remote());
  ASSERT_EQ(Pair(device).a.run(write), IBV_WC_SUCCESS);
  sink.deregister();
  sink.store_word(0);
  expect_remote_access_error(write);
  EXPECT_EQ(sink.word(), 0U);
}

TEST_F(MisuseStaleKey, DeregistrationRevokesTheLocalKey) {
  Pair pair(device);
  const Send read{IBV_WR_RDMA_READ, 1, {sink.sge(0, 8)}, source.remote()};
  ASSERT_EQ(pair.a.run(read), IBV_WC_SUCCESS);
  sink.deregister();
  sink.store_word(0);
  EXPECT_EQ(pair.a.run(read), IBV_WC_LOC_PROT_ERR);
  EXPECT_EQ(sink.word(), 0U);
}

}  // namespace
}  // namespace cqpoll::test
