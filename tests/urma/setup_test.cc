// The traps of liburma's control path, as the mock sets them.
#include <sys/wait.h>

#include <urma_ubagg.h>

#include "tests/urma/urma_fixture.h"

namespace cqpoll::test {
namespace {

using UrmaSetUp = OnUrma;

TEST_F(UrmaSetUp, InitComesFirstAndIsNotCounted) {
  urma_uninit();
  int count = 1;
  EXPECT_EQ(urma_get_device_list(&count), nullptr);
  EXPECT_TRUE(was_told("urma_init must come first"));
  EXPECT_EQ(urma_init(nullptr), URMA_SUCCESS);
  EXPECT_EQ(urma_init(nullptr), URMA_EEXIST);
  const Side side;
  EXPECT_NE(urma_uninit(), URMA_SUCCESS);
  EXPECT_TRUE(was_told("keeps no count"));
}

TEST_F(UrmaSetUp, EidIndexesAreSparse) {
  std::uint32_t count = 0;
  urma_eid_info_t* eids = urma_get_eid_list(urma_device(), &count);
  EXPECT_TRUE(count == 1 && eids[0].eid_index == 2);
  urma_free_eid_list(eids);
  EXPECT_EQ(urma_create_context(urma_device(), 0), nullptr);
  EXPECT_TRUE(was_told("take eid_index from urma_get_eid_list"));
}

TEST_F(UrmaSetUp, FailuresArePositiveAndFaultsTakeEitherName) {
  const Side side;
  fabric.inject("fail:urma_modify_jetty");
  EXPECT_EQ(side.fail(), URMA_FAIL);
  fabric.inject("fail:modify_qp,errno=ENOMEM");
  EXPECT_EQ(side.fail(), ENOMEM);
  EXPECT_EQ(fabric.calls("modify_jetty"), 2U);
}

TEST_F(UrmaSetUp, ForkedChildCannotUseIt) {
  const Side side;
  const pid_t child = ::fork();
  if (child == 0) ::_exit(urma_create_context(side.context->dev, 2) == nullptr ? 0 : 1);
  int status = -1;
  ::waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_TRUE(was_told("forked"));
}

TEST_F(UrmaSetUp, JettyIsCheckedAndItsOrderTypeRewritten) {
  const Side side;
  const std::pair<void (*)(urma_jetty_cfg_t&), const char*> mistakes[] = {
      {[](auto& wanted) { wanted.flag.bs.share_jfr = 0; }, "share_jfr"},
      {[](auto& wanted) { wanted.jfs_cfg.depth = 0; }, "depth must be from 1"},
      {[](auto& wanted) { wanted.jfs_cfg.depth = 1 << 20; }, "depth must be from 1"},
      {[](auto& wanted) { wanted.jfs_cfg.trans_mode = URMA_TM_RM; }, "must agree"},
      {[](auto& wanted) { wanted.jfs_cfg.flag.bs.order_type = URMA_OT; }, "must agree"},
      {[](auto& wanted) { wanted.jfs_cfg.priority = 0; }, "priority_info"}};
  for (const auto& [spoil, words] : mistakes) {
    urma_jetty_cfg_t wanted = side.jetty_wishes();
    spoil(wanted);
    EXPECT_EQ(urma_create_jetty(side.context, &wanted), nullptr);
    EXPECT_TRUE(was_told(words));
  }
  urma_jetty_cfg_t wanted = side.jetty_wishes();
  EXPECT_EQ(urma_delete_jetty(urma_create_jetty(side.context, &wanted)), URMA_SUCCESS);
  EXPECT_EQ(wanted.jfs_cfg.flag.bs.order_type, URMA_OL);
  wanted.jfs_cfg.trans_mode = URMA_TM_UM;
  EXPECT_EQ(urma_create_jetty(side.context, &wanted), nullptr) << "which is not advertised";
}

TEST_F(UrmaSetUp, JfcNeedsNoJfceButADepth) {
  const Side side;
  urma_jfc_cfg_t wanted{};
  EXPECT_EQ(urma_create_jfc(side.context, &wanted), nullptr);
  EXPECT_TRUE(was_told("depth"));
  wanted.depth = 1;
  EXPECT_EQ(urma_delete_jfc(urma_create_jfc(side.context, &wanted)), URMA_SUCCESS);
}

TEST_F(UrmaSetUp, OnlyRcIsBoundAndOnlyOnceAndNeverOverUtp) {
  Connected rc;
  EXPECT_EQ(urma_bind_jetty(rc.near.jetty, rc.near.targets[0]), URMA_EEXIST);
  EXPECT_TRUE(was_told("bound already"));
  Connected rm({.mode = URMA_TM_RM});
  EXPECT_EQ(urma_bind_jetty(rm.near.jetty, rm.near.targets[0]), URMA_ENOPERM);
  EXPECT_TRUE(was_told("only RC"));
  urma_rjetty_t peer = rc.far.as_peer();
  peer.tp_type = URMA_UTP;
  EXPECT_EQ(urma_import_jetty(rc.near.context, &peer, nullptr), nullptr);
  EXPECT_TRUE(was_told("tp_type"));
}

TEST_F(UrmaSetUp, SegmentRightsBuildOnEachOther) {
  Side side;
  for (const auto& [access, words] : {std::pair{URMA_ACCESS_LOCAL_ONLY | URMA_ACCESS_READ, "LOCAL_ONLY excludes"},
                                      {URMA_ACCESS_WRITE, "WRITE needs READ"},
                                      {URMA_ACCESS_ATOMIC | URMA_ACCESS_READ, "ATOMIC needs"}}) {
    EXPECT_EQ(side.register_memory(access), nullptr);
    EXPECT_TRUE(was_told(words));
  }
  urma_seg_cfg_t inside_a_page{.va = side.address() + 8, .len = 8};
  EXPECT_EQ(urma_register_seg(side.context, &inside_a_page), nullptr);
  EXPECT_TRUE(was_told("start of a page"));
  EXPECT_EQ(side.register_memory(URMA_ACCESS_READ, 2), nullptr);
  EXPECT_TRUE(was_told("NONE or PLAIN_TEXT"));
  testing::internal::CaptureStderr();
  urma_unregister_seg(side.register_memory(URMA_ACCESS_READ, URMA_TOKEN_NONE));
  EXPECT_NE(testing::internal::GetCapturedStderr().find("with no token"), std::string::npos);
}

TEST_F(UrmaSetUp, EarlyDeletesAreRefused) {
  Connected pair;
  const Side& side = pair.near;
  EXPECT_EQ(urma_delete_jetty(side.jetty), URMA_ENOPERM);
  EXPECT_TRUE(was_told("urma_delete_jetty on jetty"));
  EXPECT_TRUE(urma_unimport_jetty(side.targets[0]) != 0 && was_told("still bound"));
  EXPECT_TRUE(urma_delete_jfr(side.jfr) != 0 && was_told("still use it"));
  EXPECT_TRUE(urma_delete_jfc(side.jfc) != 0 && was_told("still use it"));
  EXPECT_TRUE(urma_delete_jfce(side.jfce) != 0 && was_told("still use it"));
  EXPECT_EQ(urma_delete_context(side.context), URMA_EAGAIN);
  EXPECT_TRUE(was_told("6 object(s)"));
  EXPECT_EQ(fabric.live().imports, 2U);
}

TEST_F(UrmaSetUp, UseAfterDeleteIsNamed) {
  Connected pair;
  urma_jetty_t* jetty = pair.near.jetty;
  urma_jfs_wr_t request = pair.near.request(1);
  pair.near.delete_jetty();
  EXPECT_EQ(urma_post_jetty_send_wr(jetty, &request, &pair.near.refused), URMA_EINVAL);
  EXPECT_TRUE(was_told("destroyed"));
}

TEST_F(UrmaSetUp, DeleteWaitsForTheAcknowledgementOfAnEvent) {
  Connected pair;
  urma_jfr_attr_t change{.mask = JFR_RX_THRESHOLD, .rx_threshold = 1};
  pair.far.expect(1);
  ASSERT_EQ(urma_modify_jfr(pair.far.jfr, &change), URMA_SUCCESS);
  pair.near.post(pair.near.request(1));
  urma_async_event_t event{};
  ASSERT_EQ(urma_get_async_event(pair.far.context, &event), URMA_SUCCESS);
  EXPECT_TRUE(event.event_type == URMA_EVENT_JFR_LIMIT && event.element.jfr == pair.far.jfr);

  pair.far.delete_jetty();
  urma_delete_jfr(pair.far.jfr);
  EXPECT_TRUE(was_told("never acknowledged"));
  urma_jfr_cfg_t wanted = pair.far.jfr_wishes();
  pair.far.jfr = urma_create_jfr(pair.far.context, &wanted);
}

TEST(UrmaMachines, ResetShowsOnlyAsAFailureWithNoCause) {
  UrmaFabric machine({.chaos_seed = 1});
  const Side side;
  machine.fabric.inject("remove");
  urma_async_event_t event{};
  errno = 0;
  EXPECT_EQ(urma_get_async_event(side.context, &event), URMA_FAIL);
  EXPECT_EQ(errno, 0);
}

TEST(UrmaMachines, BondingModeIsSetOnlyOnABondingDeviceThatHasNoObjects) {
  UrmaFabric machine({.machine = "[device bonding_dev_0]\napi = urma\n[device plain]\napi = urma"});
  bondp_set_bonding_mode_in_t mode{BONDP_BONDING_MODE_STANDALONE, BONDP_BONDING_LEVEL_IODIE};
  urma_user_ctl_in_t in{reinterpret_cast<std::uintptr_t>(&mode), sizeof(mode), BONDP_USER_CTL_SET_BONDING_MODE};
  urma_user_ctl_out_t out{};
  const Side plain({.device = 1});
  EXPECT_EQ(urma_user_ctl(plain.context, &in, &out), URMA_FAIL);
  EXPECT_TRUE(machine.was_told("deletes a jetty"));

  urma_context_t* context = urma_create_context(urma_device(), 0);
  EXPECT_EQ(urma_user_ctl(context, &in, &out), URMA_SUCCESS);
  urma_jfce_t* jfce = urma_create_jfce(context);
  EXPECT_EQ(urma_user_ctl(context, &in, &out), URMA_FAIL);
  EXPECT_TRUE(machine.was_told("before any object"));
  urma_delete_jfce(jfce);
  urma_delete_context(context);
}

TEST(UrmaMachines, CtpHasSmallSendsAndNoLoopback) {
  UrmaFabric machine({.machine = "[device a]\napi = urma\npath = ctp\n[device b]\napi = urma\npath = ctp"});
  Side near({.mode = URMA_TM_RM});
  Side far({.mode = URMA_TM_RM, .device = 1});
  urma_rjetty_t self = near.as_peer();
  urma_token_t token{kToken};
  EXPECT_EQ(urma_import_jetty(near.context, &self, &token), nullptr);
  near.aim_at(far);
  far.expect(1, 5000);
  EXPECT_EQ(near.post(near.request(1, 4097)), URMA_EINVAL);
  EXPECT_TRUE(machine.was_told("4 KB over CTP"));
  near.post(near.request(2, 4096));
  EXPECT_EQ(far.next().completion_len, 4096U);
}

}  // namespace
}  // namespace cqpoll::test
