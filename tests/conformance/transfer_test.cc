// Operations that succeed: the bytes that move and the completions that report them.
#include <algorithm>

#include "tests/conformance/verbs_fixture.h"

namespace cqpoll::test {
namespace {

// Every bit of an id must survive, since programs keep pointers there.
constexpr std::uint64_t kSendId = 0xfedc'ba98'7654'3210;
constexpr std::uint64_t kReceiveId = 0x8123'4567'89ab'cdef;
constexpr std::uint32_t kImmediate = 0xa1b2'c3d4;

struct Transfer : VerbsTest {
  // Both check the fields that are defined for every successful completion.
  ibv_wc sent(ibv_wc_opcode opcode) const { return succeeded(a.send_cq(), a.qp(), kSendId, opcode); }
  ibv_wc received(ibv_wc_opcode opcode = IBV_WC_RECV) const {
    return succeeded(b.recv_cq(), b.qp(), kReceiveId, opcode);
  }

  static ibv_wc succeeded(ibv_cq* cq, const ibv_qp* qp, std::uint64_t id, ibv_wc_opcode opcode) {
    const ibv_wc completion = next_completion(cq);
    EXPECT_EQ(completion.status, IBV_WC_SUCCESS);
    EXPECT_EQ(completion.wr_id, id);
    EXPECT_EQ(completion.opcode, opcode);
    EXPECT_EQ(completion.qp_num, qp->qp_num);
    return completion;
  }

  // Moves messages of many sizes between odd addresses, and checks each one and the bytes on either side of it.
  void expect_every_size_intact(const std::function<void(const Buffer&, const Buffer&, std::size_t)>& move) {
    constexpr std::size_t kLargest = 4 << 20;
    Buffer& from = device.add_buffer(kLargest + 8);
    Buffer& to = device.add_buffer(kLargest + 8);
    from.store(pattern(from.size()));
    for (const std::size_t size : std::initializer_list<std::size_t>{
             0, 1, 3, 8, 63, 64, 65, 255, 256, 257, 1023, 1024, 1025, 4095, 4096, 4097, 65537, 1 << 20, kLargest}) {
      SCOPED_TRACE(size);
      to.store(Bytes(size + 8));
      move(from, to, size);
      ASSERT_TRUE(to.bytes(kToOffset, size) == from.bytes(kFromOffset, size));
      ASSERT_EQ(to.data()[kToOffset - 1], 0);
      ASSERT_EQ(to.data()[kToOffset + size], 0);
    }
  }

  // Some NICs read an SGE of length 0 as 2 GiB, so an empty message has no SGE.
  static std::vector<ibv_sge> piece(const Buffer& buffer, std::size_t offset, std::size_t size) {
    return size == 0 ? std::vector<ibv_sge>{} : std::vector{buffer.sge(offset, size)};
  }

  static constexpr std::size_t kFromOffset = 1;
  static constexpr std::size_t kToOffset = 3;

  Pair pair{device};
  Endpoint& a = pair.a;
  Endpoint& b = pair.b;
};

TEST_F(Transfer, SendMovesEverySizeIntact) {
  expect_every_size_intact([&](const Buffer& from, const Buffer& to, std::size_t size) {
    b.receive({kReceiveId, {to.sge(kToOffset, size + 4)}});
    a.send({IBV_WR_SEND, kSendId, piece(from, kFromOffset, size)});
    sent(IBV_WC_SEND);
    const ibv_wc completion = received();
    EXPECT_EQ(completion.byte_len, size);
    EXPECT_EQ(completion.wc_flags & IBV_WC_WITH_IMM, 0U);
  });
}

TEST_F(Transfer, WriteMovesEverySizeIntact) {
  expect_every_size_intact([&](const Buffer& from, const Buffer& to, std::size_t size) {
    a.send({IBV_WR_RDMA_WRITE, kSendId, piece(from, kFromOffset, size), to.remote(kToOffset)});
    sent(IBV_WC_RDMA_WRITE);
  });
}

TEST_F(Transfer, ReadMovesEverySizeIntact) {
  expect_every_size_intact([&](const Buffer& from, const Buffer& to, std::size_t size) {
    a.send({IBV_WR_RDMA_READ, kSendId, piece(to, kToOffset, size), from.remote(kFromOffset)});
    EXPECT_EQ(sent(IBV_WC_RDMA_READ).byte_len, size);
  });
}

TEST_F(Transfer, SendWithImmediateCarriesTheValueBesideTheData) {
  for (const std::size_t size : {std::size_t{0}, std::size_t{16}, kSize}) {
    b.receive({kReceiveId, {sink.sge()}});
    a.send({.opcode = IBV_WR_SEND_WITH_IMM, .id = kSendId, .local = piece(source, 0, size), .immediate = kImmediate});
    sent(IBV_WC_SEND);
    const ibv_wc completion = received();
    EXPECT_NE(completion.wc_flags & IBV_WC_WITH_IMM, 0U);
    EXPECT_EQ(completion.imm_data, kImmediate);
    EXPECT_EQ(completion.byte_len, size);
    EXPECT_EQ(sink.bytes(0, size), source.bytes(0, size));
  }
}

TEST_F(Transfer, WriteWithImmediateUsesUpAReceiveButNotItsBuffer) {
  const Buffer& unused = device.add_buffer(8);
  for (const std::size_t size : {std::size_t{0}, std::size_t{16}, kSize}) {
    b.receive({kReceiveId, {unused.sge()}});
    a.send({IBV_WR_RDMA_WRITE_WITH_IMM, kSendId, piece(source, 0, size), sink.remote(), IBV_SEND_SIGNALED, kImmediate});
    const ibv_wc completion = received(IBV_WC_RECV_RDMA_WITH_IMM);
    EXPECT_NE(completion.wc_flags & IBV_WC_WITH_IMM, 0U);
    EXPECT_EQ(completion.imm_data, kImmediate);
    EXPECT_EQ(completion.byte_len, size);
    EXPECT_EQ(sink.bytes(0, size), source.bytes(0, size));
    EXPECT_EQ(unused.word(), 0U);
    sent(IBV_WC_RDMA_WRITE);
  }
}

TEST_F(Transfer, WriteAndReadLeaveThePeersReceivesAlone) {
  b.receive({.id = kReceiveId});
  EXPECT_EQ(a.run({IBV_WR_RDMA_WRITE, 1, {source.sge()}, sink.remote()}), IBV_WC_SUCCESS);
  EXPECT_EQ(a.run({IBV_WR_RDMA_READ, 2, {sink.sge()}, source.remote()}), IBV_WC_SUCCESS);
  EXPECT_EQ(a.run({.opcode = IBV_WR_SEND_WITH_IMM, .immediate = kImmediate}), IBV_WC_SUCCESS);
  EXPECT_EQ(received().imm_data, kImmediate);
}

TEST_F(Transfer, EmptyWriteAndReadNeedNoValidKey) {
  EXPECT_EQ(a.run({.opcode = IBV_WR_RDMA_WRITE}), IBV_WC_SUCCESS);
  EXPECT_EQ(a.run({.opcode = IBV_WR_RDMA_READ}), IBV_WC_SUCCESS);
}

TEST_F(Transfer, SendGathersAndScattersAcrossDifferentBoundaries) {
  const Buffer& other = device.add_buffer(kSize);
  // The message is source[5000, 8000), with its second piece taken from a copy elsewhere.
  source.store(source.bytes(5001, 1099), 1);
  b.receive({kReceiveId, {sink.sge(4000, 7), other.sge(1, 2000), sink.sge(0, 2000)}});
  a.send({IBV_WR_SEND, kSendId, {source.sge(5000, 1), source.sge(1, 1099), source.sge(6100, 1900)}});
  sent(IBV_WC_SEND);
  EXPECT_EQ(received().byte_len, 3000U);
  EXPECT_EQ(sink.bytes(4000, 7), source.bytes(5000, 7));
  EXPECT_EQ(other.bytes(1, 2000), source.bytes(5007, 2000));
  EXPECT_EQ(sink.bytes(0, 993), source.bytes(7007, 993));
  EXPECT_EQ(sink.word(993), 0U);
}

TEST_F(Transfer, WriteGathersInListOrder) {
  ASSERT_EQ(a.run({IBV_WR_RDMA_WRITE, 1, {source.sge(5000, 1500), source.sge(3, 9)}, sink.remote()}), IBV_WC_SUCCESS);
  EXPECT_EQ(sink.bytes(0, 1500), source.bytes(5000, 1500));
  EXPECT_EQ(sink.bytes(1500, 9), source.bytes(3, 9));
}

TEST_F(Transfer, ReadScattersInListOrder) {
  ASSERT_EQ(a.run({IBV_WR_RDMA_READ, 1, {sink.sge(5000, 1500), sink.sge(3, 9)}, source.remote()}), IBV_WC_SUCCESS);
  EXPECT_EQ(sink.bytes(5000, 1500), source.bytes(0, 1500));
  EXPECT_EQ(sink.bytes(3, 9), source.bytes(1500, 9));
}

TEST_F(Transfer, InlineDataNeedsNoKeyAndIsCopiedByThePost) {
  Bytes message = pattern(48);
  const auto address = reinterpret_cast<std::uintptr_t>(message.data());
  // The receive comes late, so a device that kept only the address would send zeros.
  a.send(
      {.id = kSendId, .local = {{address, 5, 0}, {address + 5, 43, 0}}, .flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE});
  std::fill(message.begin(), message.end(), 0);
  b.receive({kReceiveId, {sink.sge()}});
  sent(IBV_WC_SEND);
  EXPECT_EQ(received().byte_len, 48U);
  EXPECT_EQ(sink.bytes(0, 48), pattern(48));
}

TEST_F(Transfer, IovaIsTheAddressForBothLocalAndRemoteKeys) {
  for (const std::uint64_t iova : {std::uint64_t{0}, std::uint64_t{1} << 56}) {
    const Buffer& renamed = device.add_buffer(kSize, {.iova = iova});
    ASSERT_EQ(a.run({IBV_WR_RDMA_WRITE, 1, {source.sge(0, 200)}, renamed.remote(4000)}), IBV_WC_SUCCESS);
    EXPECT_EQ(renamed.bytes(4000, 200), source.bytes(0, 200));
    b.receive({kReceiveId, {renamed.sge(8, 200)}});
    ASSERT_EQ(a.run({.local = {renamed.sge(4000, 200)}}), IBV_WC_SUCCESS);
    received();
    EXPECT_EQ(renamed.bytes(8, 200), source.bytes(0, 200));
  }
}

TEST_F(Transfer, WriteIsInPlaceWhenALaterSendArrives) {
  b.receive({.id = kReceiveId});
  a.send({IBV_WR_RDMA_WRITE, 1, {source.sge()}, sink.remote(), 0});
  a.send({.id = kSendId});
  received();
  EXPECT_EQ(sink.bytes(), source.bytes());
  sent(IBV_WC_SEND);
}

TEST_F(Transfer, ReadSeesAnEarlierWriteOnTheSameQp) {
  const Buffer& copy = device.add_buffer(kSize);
  a.send({IBV_WR_RDMA_WRITE, 1, {source.sge()}, sink.remote(), 0});
  a.send({IBV_WR_RDMA_READ, kSendId, {copy.sge()}, sink.remote()});
  sent(IBV_WC_RDMA_READ);
  EXPECT_EQ(copy.bytes(), source.bytes());
}

TEST_F(Transfer, ReadsBeyondTheInFlightLimitWaitTheirTurn) {
  constexpr std::size_t kPiece = kSize / 32;
  for (std::size_t id = 0; id < 32; ++id) {
    a.send({IBV_WR_RDMA_READ, id, {sink.sge(id * kPiece, kPiece)}, source.remote(id * kPiece)});
  }
  for (std::size_t id = 0; id < 32; ++id) ASSERT_TRUE(completes(a.send_cq(), id));
  EXPECT_EQ(sink.bytes(), source.bytes());
}

TEST_F(Transfer, QpCanTalkToItselfThroughOneCq) {
  const Cq cq = device.make_cq(8);
  Endpoint loop(device, {.send_cq = cq.get(), .recv_cq = cq.get()});
  loop.connect(loop.address());
  loop.receive({kReceiveId, {sink.sge()}});
  loop.send({IBV_WR_SEND, kSendId, {source.sge()}});
  // Nothing orders one work queue against another.
  const ibv_wc first = next_completion(cq.get());
  ASSERT_EQ(first.status, IBV_WC_SUCCESS);
  EXPECT_EQ(first.wr_id, first.opcode == IBV_WC_SEND ? kSendId : kReceiveId);
  ASSERT_TRUE(completes(cq.get(), first.wr_id == kSendId ? kReceiveId : kSendId));
  EXPECT_EQ(sink.bytes(), source.bytes());
}

TEST_F(Transfer, FetchAndAddReturnsTheOldValueAndWrapsAround) {
  source.store_word(~std::uint64_t{0} - 1, 8);
  const std::uint64_t neighbour = source.word(16);
  a.send({.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD,
          .id = kSendId,
          .local = {sink.sge(0, 8)},
          .remote = source.remote(8),
          .compare_add = 5});
  EXPECT_EQ(sent(IBV_WC_FETCH_ADD).byte_len, 8U);
  EXPECT_EQ(sink.word(), ~std::uint64_t{0} - 1);
  EXPECT_EQ(source.word(8), 3U);
  EXPECT_EQ(source.word(16), neighbour);
}

TEST_F(Transfer, CompareAndSwapStoresOnlyOnAMatchAndAlwaysReturnsTheOldValue) {
  constexpr std::uint64_t kOld = 0x1111'2222'3333'4444;
  constexpr std::uint64_t kNew = 0x5555'6666'7777'8888;
  source.store_word(kOld);
  for (const std::uint64_t guess : {kOld ^ std::uint64_t{1} << 63, kOld}) {
    sink.store_word(0);
    a.send({.opcode = IBV_WR_ATOMIC_CMP_AND_SWP,
            .id = kSendId,
            .local = {sink.sge(0, 8)},
            .remote = source.remote(),
            .compare_add = guess,
            .swap = kNew});
    EXPECT_EQ(sent(IBV_WC_COMP_SWAP).byte_len, 8U);
    EXPECT_EQ(sink.word(), kOld);
    EXPECT_EQ(source.word(), guess == kOld ? kNew : kOld);
  }
}

}  // namespace
}  // namespace cqpoll::test
