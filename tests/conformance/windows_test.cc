// Memory windows, and registering a region anew.
#include "tests/conformance/verbs_fixture.h"

namespace cqpoll::test {
namespace {

using Mw = Handle<ibv_mw, ibv_dealloc_mw>;

// b binds windows onto bytes 100 to 199 of `hidden`, and a comes through them.
struct Windows : VerbsTest {
  ibv_mw_bind_info part(unsigned rights = IBV_ACCESS_REMOTE_WRITE) const {
    return {hidden.mr(), hidden.remote(100).address, 100, rights};
  }
  std::uint32_t bind_type_1(const ibv_mw_bind_info& info) {
    ibv_mw_bind request{5, IBV_SEND_SIGNALED, info};
    EXPECT_EQ(ibv_bind_mw(pair.b.qp(), one.get(), &request), 0);
    const ibv_wc wc = next_completion(pair.b.send_cq());
    EXPECT_EQ(wc.status, IBV_WC_SUCCESS);
    EXPECT_EQ(wc.opcode, IBV_WC_BIND_MW);
    return one->rkey;
  }
  ibv_wc_status bind_type_2(const ibv_mw_bind_info& info) {
    return pair.b.run({.opcode = IBV_WR_BIND_MW, .bind = {two.get(), key, info}});
  }
  ibv_wc_status write(std::uint32_t rkey, std::size_t length = 100) {
    return pair.a.run({IBV_WR_RDMA_WRITE, 0, {source.sge(0, length)}, {hidden.remote(100).address, rkey}});
  }

  Buffer& hidden = device.add_buffer(kSize, {.access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND});
  Pair pair{device};
  Mw one{ibv_alloc_mw(device.pd(), IBV_MW_TYPE_1)};
  Mw two{ibv_alloc_mw(device.pd(), IBV_MW_TYPE_2)};
  const std::uint32_t key = ibv_inc_rkey(two->rkey);
};
using MisuseWindows = Windows;

TEST_F(Windows, OpenTheirPartAndNoMore) {
  const std::uint32_t rkey = bind_type_1(part());
  ASSERT_EQ(write(rkey), IBV_WC_SUCCESS);
  EXPECT_EQ(hidden.bytes(100, 100), source.bytes(0, 100));
  EXPECT_EQ(write(rkey, 101), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Windows, GiveOnlyTheirRights) {
  EXPECT_EQ(write(bind_type_1(part(IBV_ACCESS_REMOTE_READ))), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Windows, BindingAgainEndsTheOldKey) {
  const std::uint32_t old_key = bind_type_1(part());
  EXPECT_EQ(write(bind_type_1(part())), IBV_WC_SUCCESS);
  EXPECT_EQ(write(old_key), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Windows, OfType2EndWithALocalInvalidate) {
  ASSERT_EQ(bind_type_2(part()), IBV_WC_SUCCESS);
  ASSERT_EQ(write(key), IBV_WC_SUCCESS);
  ASSERT_EQ(pair.b.run({.opcode = IBV_WR_LOCAL_INV, .immediate = key}), IBV_WC_SUCCESS);
  EXPECT_EQ(write(key), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Windows, OfType2EndWithThePeersSend) {
  ASSERT_EQ(bind_type_2(part()), IBV_WC_SUCCESS);
  pair.b.receive({1, {sink.sge()}});
  ASSERT_EQ(pair.a.run({.opcode = IBV_WR_SEND_WITH_INV, .local = {source.sge()}, .immediate = key}), IBV_WC_SUCCESS);
  const ibv_wc wc = next_completion(pair.b.recv_cq());
  EXPECT_EQ(wc.wc_flags & (IBV_WC_WITH_INV | IBV_WC_WITH_IMM), unsigned{IBV_WC_WITH_INV});
  EXPECT_EQ(wc.invalidated_rkey, key);
  EXPECT_EQ(sink.bytes(), source.bytes());
  EXPECT_EQ(write(key), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Windows, OfType2AreReachedOnlyThroughTheirQp) {
  ASSERT_EQ(bind_type_2(part()), IBV_WC_SUCCESS);
  Pair other(device);
  EXPECT_EQ(other.a.run({IBV_WR_RDMA_WRITE, 0, {source.sge(0, 8)}, {part().addr, key}}), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(MisuseWindows, OfType2CannotBeBoundTwice) {
  ASSERT_EQ(bind_type_2(part()), IBV_WC_SUCCESS);
  EXPECT_EQ(bind_type_2(part()), IBV_WC_MW_BIND_ERR);
}

TEST_F(MisuseWindows, NeedARegionThatAllowsThem) {
  EXPECT_EQ(bind_type_2({sink.mr(), sink.remote().address, 8, IBV_ACCESS_REMOTE_READ}), IBV_WC_MW_BIND_ERR);
}

TEST_F(MisuseWindows, KeepTheirRegionRegistered) {
  bind_type_1(part());
  EXPECT_NE(ibv_dereg_mr(hidden.mr()), 0);
}

TEST_F(MisuseWindows, AreNoLocalKeys) {
  ibv_sge through_window = hidden.sge(100, 8);
  through_window.lkey = bind_type_1(part());
  EXPECT_NE(pair.b.run({IBV_WR_RDMA_WRITE, 0, {through_window}, sink.remote()}), IBV_WC_SUCCESS);
}

using Reregistration = VerbsTest;

TEST_F(Reregistration, ChangesRightsAndPlace) {
  Pair pair(device);
  const Buffer& moved = device.add_buffer(kSize, {.access = IBV_ACCESS_LOCAL_WRITE});
  ibv_mr* mr = moved.mr();
  ASSERT_EQ(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS | IBV_REREG_MR_CHANGE_TRANSLATION, nullptr, sink.data(), kSize,
                         kFullAccess),
            0);
  EXPECT_EQ(pair.a.run({IBV_WR_RDMA_WRITE, 0, {source.sge()}, {sink.remote().address, mr->rkey}}), IBV_WC_SUCCESS);
  EXPECT_EQ(sink.bytes(), source.bytes());
  EXPECT_EQ(pair.a.run({IBV_WR_RDMA_WRITE, 0, {source.sge()}, moved.remote()}), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Reregistration, WithAnUnknownFlagIsBadInput) {
  EXPECT_EQ(ibv_rereg_mr(sink.mr(), 1 << 10, nullptr, nullptr, 0, 0), IBV_REREG_MR_ERR_INPUT);
}

}  // namespace
}  // namespace cqpoll::test
