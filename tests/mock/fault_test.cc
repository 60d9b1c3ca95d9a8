// Each kind of fault, fired.
#include <gtest/gtest-spi.h>

#include "tests/mock/instrumented.h"

namespace cqpoll::test {
namespace {

using Faults = Instrumented;
using std::chrono::milliseconds;

int device_count() {
  int count = 0;
  ibv_free_device_list(ibv_get_device_list(&count));
  return count;
}

TEST_F(Faults, FailHitsOnlyTheChosenCalls) {
  fabric.inject("fail:ibv_alloc_pd,nth=2,times=2,errno=EPERM");
  std::vector<int> errors;
  for (int call = 0; call < 4; ++call) {
    const Pd pd(ibv_alloc_pd(device.context()));
    errors.push_back(pd ? 0 : errno);
  }
  EXPECT_EQ(errors, (std::vector{0, EPERM, EPERM, 0}));
}

TEST_F(Faults, FailedPostNamesItsFirstRequestAndDoesNothing) {
  Pair pair(device);
  fabric.inject("fail:post_send");
  const PostResult result = try_send(pair.a.qp(), {write(1), write(2)});
  EXPECT_EQ(result.error, ENOMEM);
  EXPECT_EQ(result.bad_index, 0U);
  pair.a.send(write(3));
  EXPECT_TRUE(completes(pair.a.send_cq(), 3));
}

TEST_F(Faults, FailedPollLosesNoCompletion) {
  Pair pair(device);
  pair.a.send(write(1));
  fabric.inject("fail:poll_cq");
  ibv_wc completion{};
  EXPECT_LT(ibv_poll_cq(pair.a.send_cq(), 1, &completion), 0);
  EXPECT_TRUE(completes(pair.a.send_cq(), 1));
}

TEST_F(Faults, StatusFailsTheChosenRequestAndFlushesTheRest) {
  Pair pair(device);
  fabric.inject("status:IBV_WC_REM_ACCESS_ERR,nth=2");
  ASSERT_EQ(try_send(pair.a.qp(), {write(1), write(2), write(3)}).error, 0);
  EXPECT_TRUE(completes(pair.a.send_cq(), 1));
  EXPECT_TRUE(completes(pair.a.send_cq(), 2, IBV_WC_REM_ACCESS_ERR));
  EXPECT_TRUE(completes(pair.a.send_cq(), 3, IBV_WC_WR_FLUSH_ERR));
  EXPECT_TRUE(fails(pair.a));
}

TEST_F(Faults, StatusOnAReceiveFailsBothEnds) {
  Pair pair(device);
  fabric.inject("status:loc_len_err,on=recv");
  EXPECT_EQ(pair.a.run(write()), IBV_WC_SUCCESS);
  pair.b.receive({4, {sink.sge()}});
  EXPECT_EQ(pair.a.run({}), IBV_WC_REM_OP_ERR);
  EXPECT_TRUE(completes(pair.b.recv_cq(), 4, IBV_WC_LOC_LEN_ERR));
  EXPECT_TRUE(fails(pair.b));
}

TEST_F(Faults, DelayHoldsUpARequestAndThoseBehindItButNotThePost) {
  Pair pair(device);
  fabric.inject("delay:1000s,nth=1");
  ASSERT_EQ(try_send(pair.a.qp(), {write(1), write(2)}).error, 0);
  EXPECT_FALSE(has_arrived(kBriefly));
  pair.a.enter(IBV_QPS_ERR);
  EXPECT_TRUE(completes(pair.a.send_cq(), 1, IBV_WC_WR_FLUSH_ERR));
}

TEST_F(Faults, DelayLastsAtLeastItsTime) {
  Pair pair(device);
  fabric.inject("delay:20ms");
  fabric.inject("delay:30ms,call=post_send");
  const auto start = std::chrono::steady_clock::now();
  EXPECT_EQ(pair.a.run(write()), IBV_WC_SUCCESS);
  EXPECT_GE(std::chrono::steady_clock::now() - start, milliseconds(50));
}

TEST_F(Faults, BlackHoleExhaustsTheRetriesAndSaysNothing) {
  Pair pair(device, kImpatient);
  fabric.inject("blackhole:mock0/1,nth=2");
  EXPECT_EQ(pair.a.run(write()), IBV_WC_SUCCESS);
  EXPECT_EQ(pair.a.run(write()), IBV_WC_RETRY_EXC_ERR);
  EXPECT_EQ(device.port().state, IBV_PORT_ACTIVE);
  EXPECT_FALSE(readable(device.context()->async_fd, kBriefly));
}

TEST_F(Faults, BlackHoleShorterThanTheRetriesLosesNothing) {
  Pair pair(device, {.timeout = 16});
  fabric.inject("blackhole");
  pair.a.send(write(1));
  EXPECT_FALSE(has_arrived(kBriefly));
  fabric.heal();
  EXPECT_TRUE(completes(pair.a.send_cq(), 1));
}

TEST_F(Faults, FlapRaisesBothEventsAndNewConnectionsWorkAfterIt) {
  Pair old(device, kImpatient);
  fabric.inject("flap,for=1000s");
  const auto down = device.async_event(IBV_EVENT_PORT_ERR);
  ASSERT_TRUE(down);
  EXPECT_EQ(down->element.port_num, 1);
  EXPECT_EQ(device.port().state, IBV_PORT_DOWN);
  EXPECT_EQ(old.a.run(write()), IBV_WC_RETRY_EXC_ERR);
  fabric.heal();
  EXPECT_TRUE(device.async_event(IBV_EVENT_PORT_ACTIVE));
  EXPECT_EQ(Pair(device).a.run(write()), IBV_WC_SUCCESS);
}

TEST_F(Faults, TimedFlapComesAndGoesWithNoCallToPromptIt) {
  fabric.inject("flap:mock0,after=5ms,for=5ms");
  EXPECT_TRUE(device.async_event(IBV_EVENT_PORT_ERR));
  EXPECT_TRUE(device.async_event(IBV_EVENT_PORT_ACTIVE));
  EXPECT_EQ(device.port().state, IBV_PORT_ACTIVE);
}

using Removal = mock::MockTest;

TEST_F(Removal, ContextIsDeadForGoodAndTheDeviceComesBackAsNew) {
  const Context removed(ibv_open_device(Device().context()->device));
  ibv_pd* pd = ibv_alloc_pd(removed.get());
  fabric.inject("remove:mock0");
  ibv_async_event event{};
  ASSERT_EQ(ibv_get_async_event(removed.get(), &event), 0);
  EXPECT_EQ(event.event_type, IBV_EVENT_DEVICE_FATAL);
  ibv_ack_async_event(&event);
  EXPECT_EQ(ibv_get_async_event(removed.get(), &event), -1);
  EXPECT_EQ(errno, EIO);
  EXPECT_EQ(device_count(), 0);

  fabric.heal();
  EXPECT_EQ(device_count(), 1);
  EXPECT_EQ(ibv_dealloc_pd(pd), EIO);
  const Device added;
  EXPECT_EQ(Pair(added).a.run({.opcode = IBV_WR_RDMA_WRITE}), IBV_WC_SUCCESS);
}

TEST_F(Faults, MemoryIsCappedOnlyOnRequestAndGivenBack) {
  const Pages memory(16 << 20);
  const auto registered = [&](std::size_t bytes) { return Mr(ibv_reg_mr(device.pd(), memory.data(), bytes, 0)); };
  EXPECT_TRUE(registered(memory.size()));
  fabric.inject("memlock:64K");
  Mr first = registered(40 << 10);
  EXPECT_TRUE(first);
  EXPECT_FALSE(registered(40 << 10));
  EXPECT_EQ(errno, ENOMEM);
  EXPECT_EQ(ibv_create_cq(device.context(), 1000, nullptr, nullptr, 0), nullptr);
  first.reset();
  EXPECT_TRUE(registered(40 << 10));
}

TEST_F(Faults, MistypedSpecIsRefusedWithTheCauseAndTheForms) {
  for (const auto& [spec, cause] : {std::pair{"", "not a kind of fault"},
                                    {"flop", "'flop' is not a kind"},
                                    {"fail:ibv_post", "choose from ibv_open_device"},
                                    {"fail:reg_mr,errno=ENOPE", "such as ENOMEM"},
                                    {"fail:reg_mr,nth=0", "from 1"},
                                    {"fail:reg_mr,nth=1,nth=2", "given twice"},
                                    {"fail:reg_mr,for=1s", "'for' does not belong"},
                                    {"fail:ack_cq_events", "no way to fail"},
                                    {"status:SUCCESS", "not an error status"},
                                    {"delay:5", "such as 50us"},
                                    {"delay:-1s", "such as 50us"},
                                    {"flap:mlx5_0", "choose from mock0"},
                                    {"flap:mock0/2", "from 1 to 1"},
                                    {"flap,after=1s,nth=2", "'after' does not belong"},
                                    {"remove:mock0/1", "name no port"},
                                    {"memlock:lots", "not a whole number"}}) {
    EXPECT_TRUE(
        mentions(refusal_of([this, text = spec] { fabric.inject(text); }), {cause, "The forms are", "fail:VERB"}));
  }
}

TEST(Fixture, FailsATestWhoseFaultNeverFiredOrThatMisusedVerbs) {
  struct Idle : mock::MockTest {
    void TestBody() override { fabric.inject("fail:create_qp,nth=9"); }
  };
  EXPECT_NONFATAL_FAILURE(Idle().TestBody(), "fail:create_qp,nth=9 never fired");
  struct Careless : Instrumented {
    void TestBody() override { ibv_dealloc_pd(device.pd()); }
  };
  EXPECT_NONFATAL_FAILURE(Careless().TestBody(), "ibv_dealloc_pd on PD");
}

}  // namespace
}  // namespace cqpoll::test
