// Completion channels, arming, and acknowledgement.
#include <fcntl.h>

#include <cerrno>
#include <future>
#include <set>

#include "tests/conformance/verbs_fixture.h"

namespace cqpoll::test {
namespace {

constexpr int kAny = 0;
constexpr int kSolicitedOnly = 1;

void make_non_blocking(int fd) { ASSERT_EQ(fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK), 0); }

// Runs `destroy` on another thread and checks that it returns only once `acknowledge` has run.
void expect_waits_for(const std::function<void()>& acknowledge, const std::function<void()>& destroy) {
  auto destroyed = std::async(std::launch::async, destroy);
  // If the object is gone already, acknowledging would touch freed memory.
  ASSERT_EQ(destroyed.wait_for(kBriefly), std::future_status::timeout);
  acknowledge();
  destroyed.get();
}

struct Events : VerbsTest {
  static void arm(ibv_cq* queue, int solicited_only) { ASSERT_EQ(ibv_req_notify_cq(queue, solicited_only), 0); }

  // Causes one completion on `cq` and leaves it there.
  void deliver(unsigned flags = 0) {
    pair.b.receive();
    ASSERT_EQ(pair.a.run({.flags = IBV_SEND_SIGNALED | flags}), IBV_WC_SUCCESS);
  }

  ibv_cq* event() const { return cq_event(channel.get()); }
  bool quiet() const { return !readable(channel->fd, kBriefly); }

  int tag = 0;
  Channel channel = device.make_channel();
  Cq cq = device.make_cq(16, channel.get(), &tag);
  Pair pair{device, {.channel = channel.get()}, {.recv_cq = cq.get()}};
};

TEST_F(Events, UnarmedCqRaisesNone) {
  deliver(IBV_SEND_SOLICITED);
  ASSERT_TRUE(completes(cq.get(), 0));
  EXPECT_TRUE(quiet());
}

TEST_F(Events, EventNamesItsCqAndComesNoEarlierThanTheCompletion) {
  arm(cq.get(), kAny);
  pair.b.receive();
  pair.a.send({});
  ASSERT_TRUE(readable(channel->fd));
  ibv_cq* from = nullptr;
  void* context = nullptr;
  ASSERT_EQ(ibv_get_cq_event(channel.get(), &from, &context), 0);
  ibv_ack_cq_events(from, 1);
  EXPECT_EQ(from, cq.get());
  EXPECT_EQ(context, &tag);
  EXPECT_TRUE(try_completion(cq.get()));
}

TEST_F(Events, ArmingIsOneShotHoweverOftenItWasAsked) {
  arm(cq.get(), kAny);
  arm(cq.get(), kAny);
  for (int i = 0; i < 3; ++i) {
    deliver();
    ASSERT_TRUE(completes(cq.get(), 0));
  }
  EXPECT_EQ(event(), cq.get());
  EXPECT_TRUE(quiet());
}

TEST_F(Events, EachNewArmingRaisesAnother) {
  for (int i = 0; i < 20; ++i) {
    arm(cq.get(), kAny);
    deliver();
    ASSERT_EQ(event(), cq.get());
    ASSERT_TRUE(completes(cq.get(), 0));
  }
}

// This is why a program must poll again between arming and sleeping.
TEST_F(Events, CompletionOlderThanTheArmingRaisesNone) {
  // The first event proves that the completion is in the CQ, without taking it out.
  arm(cq.get(), kAny);
  deliver();
  ASSERT_EQ(event(), cq.get());
  arm(cq.get(), kAny);
  EXPECT_TRUE(quiet());
  deliver();
  EXPECT_EQ(event(), cq.get());
}

TEST_F(Events, SolicitedOnlyArmingWaitsForASolicitedMessage) {
  arm(cq.get(), kSolicitedOnly);
  deliver();
  ASSERT_TRUE(completes(cq.get(), 0));
  EXPECT_TRUE(quiet());
  deliver(IBV_SEND_SOLICITED);
  EXPECT_EQ(event(), cq.get());
}

TEST_F(Events, WriteWithImmediateCanBeSolicited) {
  arm(cq.get(), kSolicitedOnly);
  pair.b.receive();
  pair.a.send({IBV_WR_RDMA_WRITE_WITH_IMM, 1, {source.sge()}, sink.remote(), IBV_SEND_SIGNALED | IBV_SEND_SOLICITED});
  EXPECT_EQ(event(), cq.get());
}

TEST_F(Events, SuccessfulSendCompletionIsNeverSolicited) {
  arm(pair.a.send_cq(), kSolicitedOnly);
  deliver(IBV_SEND_SOLICITED);
  EXPECT_TRUE(quiet());
}

TEST_F(Events, FailedReceiveCountsAsSolicited) {
  arm(cq.get(), kSolicitedOnly);
  pair.b.receive();
  pair.b.enter(IBV_QPS_ERR);
  EXPECT_EQ(event(), cq.get());
}

TEST_F(Events, FailedSendCountsAsSolicited) {
  arm(pair.a.send_cq(), kSolicitedOnly);
  pair.a.send({IBV_WR_RDMA_WRITE, 1, {source.sge(0, 8)}, sink.remote(kSize)});
  EXPECT_EQ(event(), pair.a.send_cq());
}

TEST_F(Events, ArmingForAnyCompletionOutranksSolicitedOnlyInEitherOrder) {
  for (const int first : {kSolicitedOnly, kAny}) {
    arm(cq.get(), first);
    arm(cq.get(), first == kAny ? kSolicitedOnly : kAny);
    deliver();
    ASSERT_EQ(event(), cq.get());
    ASSERT_TRUE(completes(cq.get(), 0));
  }
}

TEST_F(Events, TwoCqsOnOneChannelRaiseOneEach) {
  arm(cq.get(), kAny);
  arm(pair.a.send_cq(), kAny);
  deliver();
  EXPECT_EQ((std::set{event(), event()}), (std::set{cq.get(), pair.a.send_cq()}));
  EXPECT_TRUE(quiet());
}

TEST_F(Events, BlockingChannelSleepsUntilTheEvent) {
  arm(cq.get(), kAny);
  auto woken = std::async(std::launch::async, [&] {
    ibv_cq* from = nullptr;
    void* context = nullptr;
    if (ibv_get_cq_event(channel.get(), &from, &context) == 0) ibv_ack_cq_events(from, 1);
    return from;
  });
  EXPECT_EQ(woken.wait_for(kBriefly), std::future_status::timeout);
  deliver();
  EXPECT_EQ(woken.get(), cq.get());
}

TEST_F(Events, NonBlockingChannelSaysTryAgainUntilThereIsOne) {
  make_non_blocking(channel->fd);
  arm(cq.get(), kAny);
  ibv_cq* from = nullptr;
  void* context = nullptr;
  EXPECT_EQ(ibv_get_cq_event(channel.get(), &from, &context), -1);
  EXPECT_EQ(errno, EAGAIN);
  deliver();
  EXPECT_EQ(event(), cq.get());
}

TEST_F(Events, NonBlockingAsyncQueueSaysTryAgainWhenEmpty) {
  make_non_blocking(device.context()->async_fd);
  ibv_async_event nothing{};
  EXPECT_EQ(ibv_get_async_event(device.context(), &nothing), -1);
  EXPECT_EQ(errno, EAGAIN);
}

TEST_F(Events, DestroyingACqWithdrawsItsUnreadEvent) {
  arm(cq.get(), kAny);
  deliver();
  ASSERT_TRUE(readable(channel->fd));
  pair.b.destroy_qp();
  cq.reset();
  make_non_blocking(channel->fd);
  ibv_cq* from = nullptr;
  void* context = nullptr;
  EXPECT_EQ(ibv_get_cq_event(channel.get(), &from, &context), -1);
}

TEST_F(Events, DestroyingACqWaitsUntilEveryEventReadIsAcknowledged) {
  ibv_cq* from = nullptr;
  for (int i = 0; i < 3; ++i) {
    arm(cq.get(), kAny);
    deliver();
    ASSERT_TRUE(readable(channel->fd));
    void* context = nullptr;
    ASSERT_EQ(ibv_get_cq_event(channel.get(), &from, &context), 0);
    EXPECT_TRUE(completes(cq.get(), 0));
  }
  ibv_ack_cq_events(from, 2);
  pair.b.destroy_qp();
  expect_waits_for([&] { ibv_ack_cq_events(from, 1); }, [&] { cq.reset(); });
}

TEST_F(Events, DestroyingAnSrqWaitsUntilItsAsyncEventIsAcknowledged) {
  Srq srq = device.make_srq(4);
  Pair shared(device, {}, {.srq = srq.get()});
  post_receive(srq.get(), {});
  ibv_srq_attr limit{.max_wr = 0, .max_sge = 0, .srq_limit = 1};
  ASSERT_EQ(ibv_modify_srq(srq.get(), &limit, IBV_SRQ_LIMIT), 0);
  ASSERT_EQ(shared.a.run({}), IBV_WC_SUCCESS);
  ASSERT_TRUE(readable(device.context()->async_fd));
  ibv_async_event reached{};
  ASSERT_EQ(ibv_get_async_event(device.context(), &reached), 0);
  EXPECT_EQ(reached.event_type, IBV_EVENT_SRQ_LIMIT_REACHED);
  shared.b.destroy_qp();
  expect_waits_for([&] { ibv_ack_async_event(&reached); }, [&] { srq.reset(); });
}

}  // namespace
}  // namespace cqpoll::test
