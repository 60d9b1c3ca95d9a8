// The traps of liburma's data path, as the mock sets them.
#include "cqpoll/urma_source.h"
#include "tests/urma/urma_fixture.h"

namespace cqpoll::test {
namespace {

using UrmaTraffic = OnUrma;

int events_on(const Side& side, int timeout_ms = 0) {
  urma_jfc_t* jfc = nullptr;
  int count = -1;
  while (count < 0) count = urma_wait_jfc(side.jfce, 1, timeout_ms, &jfc);
  return count;
}

void acknowledge(Side& side) {
  std::uint32_t one = 1;
  urma_ack_jfc(&side.jfc, &one, 1);
}

TEST_F(UrmaTraffic, OnlyAReceiveHasAnOpcodeAPeerAndImmediateData) {
  Connected pair;
  pair.far.expect(1);
  urma_jfs_wr_t request = pair.near.request(7);
  request.opcode = URMA_OPC_SEND_IMM;
  request.send.imm_data = 1 << 20;
  EXPECT_EQ(pair.near.post(request), URMA_EINVAL);
  EXPECT_TRUE(was_told("20 bits"));
  request.send.imm_data = 0xfffff;
  pair.near.post(request);

  const urma_cr_t received = pair.far.next();
  EXPECT_TRUE(received.flag.bs.s_r == 1 && received.opcode == URMA_CR_OPC_SEND_WITH_IMM &&
              received.imm_data == 0xfffff);
  EXPECT_TRUE(received.remote_id.id == pair.near.jetty->jetty_id.id &&
              received.local_id == pair.far.jetty->jetty_id.id);
  const urma_cr_t sent = pair.near.next();
  EXPECT_TRUE(sent.flag.bs.s_r == 0 && sent.user_ctx == 7);
  EXPECT_TRUE(sent.opcode != URMA_CR_OPC_SEND_WITH_IMM && sent.imm_data != 0xfffff &&
              sent.remote_id.id != received.local_id);
}

TEST_F(UrmaTraffic, FullQueueTakesWhatIsAheadOfBadWr) {
  Connected pair;
  pair.far.expect(kDepth);
  std::array<urma_jfs_wr_t, kDepth + 2> chain{};
  for (std::size_t i = 0; i < chain.size(); ++i)
    (chain[i] = pair.near.request(i)).next = i + 1 < chain.size() ? &chain[i + 1] : nullptr;
  EXPECT_EQ(urma_post_jetty_send_wr(pair.near.jetty, chain.data(), nullptr), URMA_EINVAL);
  EXPECT_TRUE(was_told("bad_wr"));
  EXPECT_EQ(urma_post_jetty_send_wr(pair.near.jetty, chain.data(), &pair.near.refused), URMA_ENOMEM);
  EXPECT_TRUE(was_told("overflows"));
  EXPECT_EQ(pair.near.refused, &chain[kDepth]);

  std::array<urma_cr_t, kDepth> records{};
  int total = 0;
  EXPECT_TRUE(comes_true([&] {
    const int count = urma_poll_jfc(pair.far.jfc, kDepth, records.data());
    EXPECT_LE(count, 16) << "so a short batch does not prove it empty";
    return (total += count) == kDepth;
  }));
}

TEST_F(UrmaTraffic, RequestsThatUdmaWouldCrashOnAreNamed) {
  Side unbound;
  EXPECT_TRUE(unbound.post(unbound.request(1)) == URMA_EINVAL && was_told("not bound"));
  Side aimless({.mode = URMA_TM_RM});
  EXPECT_TRUE(aimless.post(aimless.request(1)) == URMA_EINVAL && was_told("tjetty"));
  Connected pair;
  EXPECT_TRUE(pair.near.post(pair.near.request(1, 65'537)) == URMA_EINVAL && was_told("64 KB over RTP"));
}

TEST_F(UrmaTraffic, RemoteSideIsOneImportedPieceAndNeedsTheToken) {
  Connected pair;
  Side& near = pair.near;
  std::array<urma_sge_t, 13> local{};
  local.fill({near.address(), 1, near.segment});
  urma_sge_t remote = near.import_memory_of(pair.far, 6);
  const auto attempt = [&](urma_opcode_t opcode, urma_sg_t source, urma_sg_t destination) {
    urma_jfs_wr_t request = near.request(1);
    request.opcode = opcode;
    request.rw = {source, destination};
    return near.post(request);
  };
  EXPECT_TRUE(attempt(URMA_OPC_READ, {local.data(), 1}, {&remote, 1}) != 0 && was_told("urma_import_seg"));
  EXPECT_TRUE(attempt(URMA_OPC_WRITE, {local.data(), 1}, {local.data(), 2}) != 0 && was_told("one piece"));
  EXPECT_TRUE(attempt(URMA_OPC_READ, {&remote, 1}, {local.data(), 7}) != 0 && was_told("at most 6"));
  EXPECT_TRUE(attempt(URMA_OPC_WRITE_IMM, {local.data(), 13}, {&remote, 1}) != 0 && was_told("at most 12"));

  near.memory[0] = 'x';
  attempt(URMA_OPC_WRITE, {local.data(), 6}, {&remote, 1});
  EXPECT_EQ(near.next().status, URMA_CR_SUCCESS);
  EXPECT_STREQ(pair.far.memory.data(), "xxxxxx");
  remote = near.import_memory_of(pair.far, 6, {kToken + 1});
  attempt(URMA_OPC_READ, {&remote, 1}, {local.data(), 6});
  EXPECT_EQ(near.next().status, URMA_CR_REM_ACCESS_ABORT_ERR);
}

TEST_F(UrmaTraffic, ReadAndWriteNeedMaxRsge) {
  Side near;
  const Side far;
  near.delete_jetty();
  urma_jetty_cfg_t wanted = near.jetty_wishes();
  wanted.jfs_cfg.max_rsge = 0;
  near.jetty = urma_create_jetty(near.context, &wanted);
  near.aim_at(far);
  urma_jfs_wr_t request = near.request(1);
  request.opcode = URMA_OPC_WRITE;
  EXPECT_TRUE(near.post(request) != 0 && was_told("max_rsge"));
}

TEST_F(UrmaTraffic, RmReachesManyPeersWithTheirTokensAndKeepsOnlyTheOrderAskedFor) {
  Connected pair({.mode = URMA_TM_RM});
  Side third({.mode = URMA_TM_RM});
  pair.far.expect(4);
  for (const urma_place_order_t order : {URMA_STRONG_ORDER, URMA_NO_ORDER}) {
    urma_jfs_wr_t first = pair.near.request(1, 1);
    urma_jfs_wr_t second = pair.near.request(2, 2);
    first.next = &second;
    second.flag.bs.place_order = order & 3;
    pair.near.post(first);
    EXPECT_EQ(pair.far.next().completion_len, order == URMA_STRONG_ORDER ? 1U : 2U);
    EXPECT_EQ(pair.far.next().remote_id.id, pair.near.jetty->jetty_id.id);
    for (int i = 0; i < 2; ++i) pair.near.next();
  }
  third.expect(2);
  for (const std::uint32_t token : {kToken, kToken + 1}) {
    pair.near.aim_at(third, {token});
    pair.near.post(pair.near.request(3));
    EXPECT_EQ(pair.near.next().status, token == kToken ? URMA_CR_SUCCESS : URMA_CR_ACK_TIMEOUT_ERR);
  }
}

TEST_F(UrmaTraffic, FailedRequestDoesNotStopTheQueueUnlessAskedTo) {
  for (const bool suspends : {false, true}) {
    Connected pair({.suspends = suspends, .rnr_retry = 0});
    pair.near.post(pair.near.request(1));
    EXPECT_EQ(pair.near.next().status, URMA_CR_RNR_RETRY_CNT_EXC_ERR);
    pair.far.expect(1);
    pair.near.post(pair.near.request(2));
    const urma_cr_t record = pair.near.next();
    EXPECT_EQ(record.status, suspends ? URMA_CR_WR_SUSPEND_DONE : URMA_CR_SUCCESS);
    EXPECT_EQ(record.user_ctx == 2, !suspends) << "a marker's is garbage";
  }
}

TEST_F(UrmaTraffic, FlushHasTwoStepsAndLeavesReceivesOut) {
  Connected pair;
  Side& side = pair.near;
  side.expect(3);
  for (std::uint64_t i = 1; i <= 3; ++i) side.post(side.request(i));  // they wait, as the peer has no receive
  urma_jetty_attr_t no_mask{.state = URMA_JETTY_STATE_ERROR};
  EXPECT_TRUE(urma_modify_jetty(side.jetty, &no_mask) == URMA_EINVAL && was_told("mask"));
  side.fail();

  std::array<urma_cr_t, kDepth + 1> rest{};
  EXPECT_EQ(urma_flush_jetty(side.jetty, kDepth, rest.data()), 0) << "before the marker";
  const urma_cr_t begun = side.next();
  EXPECT_TRUE(begun.status == URMA_CR_WR_FLUSH_ERR && begun.user_ctx == 1);
  const urma_cr_t marker = side.next();
  EXPECT_TRUE(marker.status == URMA_CR_WR_FLUSH_ERR_DONE && marker.local_id == side.jetty->jetty_id.id &&
              marker.user_ctx > 1000);
  EXPECT_TRUE(side.is_quiet());
  EXPECT_TRUE(urma_flush_jetty(side.jetty, kDepth + 1, rest.data()) < 0 && was_told("count"));
  ASSERT_EQ(urma_flush_jetty(side.jetty, 1, rest.data()), 1);
  EXPECT_TRUE(rest[0].status == URMA_CR_WR_UNHANDLED && rest[0].user_ctx == 2);
  side.delete_jetty();
  EXPECT_TRUE(was_told("call urma_flush_jetty until"));
}

TEST_F(UrmaTraffic, DeletingAJettyDropsItsUnreadRecords) {
  Connected pair;
  pair.far.expect(1);
  pair.near.post(pair.near.request(1));
  pair.near.next();
  pair.far.delete_jetty();
  EXPECT_TRUE(pair.far.is_quiet());
}

TEST_F(UrmaTraffic, FailedPollLosesRecords) {
  Connected pair;
  pair.far.expect(1);
  pair.near.post(pair.near.request(1));
  pair.near.next();
  fabric.inject("fail:poll_jfc");
  urma_cr_t record{};
  EXPECT_EQ(urma_poll_jfc(pair.far.jfc, 1, &record), -1);
  EXPECT_TRUE(pair.far.is_quiet());
}

TEST_F(UrmaTraffic, JfcThatIsTooSmallOverruns) {
  Side near;
  Side far({.jfc_depth = 1});
  near.aim_at(far);
  far.aim_at(near);
  far.expect(2);
  for (int i = 0; i < 2; ++i) near.post(near.request(1));
  urma_async_event_t event{};
  ASSERT_EQ(urma_get_async_event(far.context, &event), URMA_SUCCESS);
  EXPECT_EQ(event.event_type, URMA_EVENT_JFC_ERR);
  urma_ack_async_event(&event);
  EXPECT_TRUE(was_told("urma_create_jfc made JFC"));
}

TEST_F(UrmaTraffic, ArmingIsOneShotAndCountsOnlyAfterTheAcknowledgement) {
  Connected pair;
  Side& far = pair.far;
  far.expect(4);
  const auto deliver = [&] {
    pair.near.post(pair.near.request(1));
    far.next();
  };
  urma_rearm_jfc(far.jfc, false);
  deliver();
  ASSERT_EQ(events_on(far, -1), 1);
  deliver();
  urma_rearm_jfc(far.jfc, false);
  EXPECT_TRUE(was_told("call urma_ack_jfc first"));
  deliver();
  EXPECT_EQ(events_on(far, 20), 0);
  acknowledge(far);
  urma_rearm_jfc(far.jfc, false);
  deliver();
  EXPECT_EQ(events_on(far, -1), 1);
  acknowledge(far);
}

TEST(UrmaChaos, RearmMayFailWhileRecordsRemainAndWaitMayBeInterrupted) {
  const UrmaFabric machine({.chaos_seed = 1});
  Connected pair;
  pair.far.expect(1);
  pair.near.post(pair.near.request(1));
  pair.near.next();
  EXPECT_NE(urma_rearm_jfc(pair.far.jfc, false), URMA_SUCCESS);
  urma_jfc_t* jfc = nullptr;
  EXPECT_TRUE(comes_true([&] { return urma_wait_jfc(pair.near.jfce, 1, 0, &jfc) < 0 && errno == 512; }));
}

struct UrmaSource : OnMockInEveryMode {
  UrmaSource() { GTEST_FLAG_SET(death_test_style, "threadsafe"); }
};
IN_EVERY_WAITING_MODE(UrmaSource);

TEST_P(UrmaSource, DrainsAJfcOfTheProgramsOwnAndReportsItsFailureOnce) {
  Connected pair;
  Mailbox<std::uint64_t> received;
  Mailbox<Error> failures;
  const auto on_records = [&](std::span<const urma_cr_t> records) {
    for (const urma_cr_t& record : records) received.put(record.user_ctx);
  };
  const PollerGroup group(group_options(GetParam()));
  const Registration registration = group.pollers()[0].add(
      make_urma_source(pair.far.jfc, on_records, [&](const Error& error) { failures.put(error); }));
  pair.far.expect(kDepth);
  for (std::uint64_t i = 0; i < kDepth; ++i) {
    pair.near.post(pair.near.request(i));
    EXPECT_EQ(received.take(), 100 + i);
  }
  fabric.inject("fail:poll_jfc,times=all");
  group.pollers()[0].synchronize();
  EXPECT_TRUE(says(failures.take(), Errc::device_failure, "urma_poll_jfc"));
  group.pollers()[0].synchronize();
  EXPECT_TRUE(failures.empty());
}

TEST_P(UrmaSource, RemovalAfterExitIsHarmless) {
  const auto scenario = [&] {
    static std::optional<PollerGroup> group;
    static Registration registration;
    group.emplace(group_options(GetParam()));
    fabric.inject("exithook");
    const Side side;
    registration = group->pollers()[0].add(make_urma_source(side.jfc, [](auto) {}));
    std::thread([] { std::exit(5); }).join();
  };
  EXPECT_EXIT(scenario(), testing::ExitedWithCode(5), "^[^\n]*never destroyed[^\n]*\n$");
}

}  // namespace
}  // namespace cqpoll::test
