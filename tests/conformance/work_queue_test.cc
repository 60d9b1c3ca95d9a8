// Posting: lists that fail part of the way, full queues, and which sends complete.
#include <algorithm>
#include <array>
#include <cerrno>
#include <utility>

#include "tests/conformance/verbs_fixture.h"

namespace cqpoll::test {
namespace {

using Posting = VerbsTest;
using Signalling = VerbsTest;
using MisuseOverflow = VerbsTest;
using MisusePosting = VerbsTest;

constexpr QpOptions kShallow{.cap = {7, 7, 1, 1, 0}};

// A device may hold more than it granted, but not this many times more.
constexpr std::size_t kSlack = 4;

// Providers disagree on which of the two an oversized send request earns.
bool is_too_large(int error) { return error == EINVAL || error == ENOMEM; }

template <typename Request>
std::vector<Request> numbered(std::size_t count) {
  std::vector<Request> requests(count);
  for (std::size_t i = 0; i < count; ++i) requests[i].id = i;
  return requests;
}

TEST_F(MisusePosting, SendListStopsAtTheRequestWithTooManySges) {
  Pair pair(device);
  auto list = numbered<Send>(3);
  list[1].local.assign(pair.a.granted().max_send_sge + 1, source.sge(0, 1));
  pair.b.receive();
  pair.b.receive();
  const PostResult result = try_send(pair.a.qp(), list);
  EXPECT_PRED1(is_too_large, result.error);
  EXPECT_EQ(result.bad_index, 1U);
  pair.a.send({.id = 9});
  EXPECT_TRUE(completes(pair.a.send_cq(), 0));
  EXPECT_TRUE(completes(pair.a.send_cq(), 9));
}

TEST_F(MisusePosting, ReceiveListStopsAtTheRequestWithTooManySges) {
  Pair pair(device);
  auto list = numbered<Receive>(3);
  list[1].local.assign(pair.b.granted().max_recv_sge + 1, sink.sge(0, 1));
  const PostResult result = try_receive(pair.b.qp(), list);
  EXPECT_EQ(result.error, EINVAL);
  EXPECT_EQ(result.bad_index, 1U);
  pair.b.receive({.id = 9});
  for (const std::uint64_t id : {0U, 9U}) {
    EXPECT_EQ(pair.a.run({}), IBV_WC_SUCCESS);
    EXPECT_TRUE(completes(pair.b.recv_cq(), id));
  }
}

TEST_F(MisusePosting, InlineDataMayFillTheGrantedSizeButNotExceedIt) {
  Pair pair(device);
  const std::size_t limit = pair.a.granted().max_inline_data;
  const auto write = [&](std::vector<ibv_sge> pieces) {
    return Send{IBV_WR_RDMA_WRITE, 0, std::move(pieces), sink.remote(), IBV_SEND_SIGNALED | IBV_SEND_INLINE};
  };
  const PostResult result = try_send(pair.a.qp(), {write({source.sge(0, limit), source.sge(limit, 1)})});
  EXPECT_PRED1(is_too_large, result.error);
  EXPECT_EQ(result.bad_index, 0U);
  ASSERT_EQ(pair.a.run(write({source.sge(0, limit)})), IBV_WC_SUCCESS);
  EXPECT_EQ(sink.bytes(0, limit), source.bytes(0, limit));
}

TEST_F(Posting, QueuesHoldTheGrantedDepthRoundAfterRound) {
  Pair pair(device, kShallow, kShallow);
  const std::size_t depth = std::min(pair.a.granted().max_send_wr, pair.b.granted().max_recv_wr);
  for (int round = 0; round < 5; ++round) {
    ASSERT_EQ(try_receive(pair.b.qp(), numbered<Receive>(depth)).error, 0);
    ASSERT_EQ(try_send(pair.a.qp(), numbered<Send>(depth)).error, 0);
    for (std::size_t id = 0; id < depth; ++id) {
      ASSERT_TRUE(completes(pair.a.send_cq(), id));
      ASSERT_TRUE(completes(pair.b.recv_cq(), id));
    }
  }
}

TEST_F(Posting, PollReturnsNoMoreThanAskedAndKeepsTheOrder) {
  Pair pair(device);
  ASSERT_EQ(try_receive(pair.b.qp(), numbered<Receive>(10)).error, 0);
  ASSERT_EQ(try_send(pair.a.qp(), numbered<Send>(10)).error, 0);
  std::vector<std::uint64_t> ids;
  ASSERT_TRUE(eventually([&] {
    std::array<ibv_wc, 10> batch{};
    const int count = ibv_poll_cq(pair.b.recv_cq(), 3, batch.data());
    EXPECT_LE(count, 3);
    for (int i = 0; i < count; ++i) ids.push_back(batch.at(static_cast<std::size_t>(i)).wr_id);
    return ids.size() >= 10;
  }));
  EXPECT_EQ(ids, (std::vector<std::uint64_t>{0, 1, 2, 3, 4, 5, 6, 7, 8, 9}));
}

TEST_F(Signalling, UnsignalledSendIsDeliveredButDoesNotComplete) {
  Pair pair(device);
  ASSERT_EQ(try_receive(pair.b.qp(), numbered<Receive>(2)).error, 0);
  pair.a.send({.id = 0, .flags = 0});
  pair.a.send({.id = 1});
  EXPECT_TRUE(completes(pair.a.send_cq(), 1));
  EXPECT_TRUE(completes(pair.b.recv_cq(), 0));
  EXPECT_TRUE(completes(pair.b.recv_cq(), 1));
}

TEST_F(Signalling, SignalAllCompletesSendsThatDidNotAsk) {
  Pair pair(device, {.signal_all = true});
  pair.b.receive();
  pair.a.send({.id = 1, .flags = 0});
  EXPECT_TRUE(completes(pair.a.send_cq(), 1));
}

TEST_F(Signalling, OneCompletionFreesTheUnsignalledSlotsBeforeIt) {
  Pair pair(device, kShallow);
  const Send write{.opcode = IBV_WR_RDMA_WRITE, .local = {source.sge(0, 8)}, .remote = sink.remote(), .flags = 0};
  std::vector<Send> list(pair.a.granted().max_send_wr, write);
  list.back().id = 1;
  list.back().flags = IBV_SEND_SIGNALED;
  for (int round = 0; round < 10; ++round) {
    ASSERT_EQ(try_send(pair.a.qp(), list).error, 0);
    ASSERT_TRUE(completes(pair.a.send_cq(), 1));
  }
}

TEST_F(MisuseOverflow, FullSendQueueRefusesTheRestOfTheListAndRunsWhatItTook) {
  // With no receive at the peer, nothing leaves the queue while the list is posted.
  Pair pair(device, kShallow);
  const PostResult result = try_send(pair.a.qp(), numbered<Send>(kSlack * pair.a.granted().max_send_wr));
  ASSERT_EQ(result.error, ENOMEM);
  const std::size_t taken = result.bad_index.value_or(0);
  EXPECT_GE(taken, pair.a.granted().max_send_wr);
  for (std::size_t id = 0; id < taken; ++id) {
    pair.b.receive();
    ASSERT_TRUE(completes(pair.a.send_cq(), id));
  }
  pair.b.receive();
  EXPECT_EQ(pair.a.run({.id = 1000}), IBV_WC_SUCCESS);
}

TEST_F(MisuseOverflow, FullReceiveQueueRefusesTheRestOfTheListUntilOneCompletes) {
  Pair pair(device, {}, kShallow);
  const PostResult result = try_receive(pair.b.qp(), numbered<Receive>(kSlack * pair.b.granted().max_recv_wr));
  ASSERT_EQ(result.error, ENOMEM);
  EXPECT_GE(result.bad_index, pair.b.granted().max_recv_wr);
  ASSERT_EQ(pair.a.run({}), IBV_WC_SUCCESS);
  ASSERT_TRUE(completes(pair.b.recv_cq(), 0));
  EXPECT_EQ(try_receive(pair.b.qp(), numbered<Receive>(1)).error, 0);
}

// Sends one message at a time, each seen to arrive, and never polls the sender's CQ. Returns the first error.
int send_until_refused(Pair& pair, unsigned flags) {
  for (std::size_t id = 0; id < kSlack * pair.a.granted().max_send_wr; ++id) {
    pair.b.receive({.id = id});
    if (const int error = try_send(pair.a.qp(), {{.flags = flags}}).error; error != 0) return error;
    EXPECT_TRUE(completes(pair.b.recv_cq(), id));
  }
  return 0;
}

TEST_F(MisuseOverflow, UnsignalledSendsHoldTheirSlotsAfterDelivery) {
  Pair pair(device, kShallow);
  EXPECT_EQ(send_until_refused(pair, 0), ENOMEM);
}

TEST_F(MisuseOverflow, SignalledSendsHoldTheirSlotsUntilPolled) {
  Pair pair(device, kShallow);
  ASSERT_EQ(send_until_refused(pair, IBV_SEND_SIGNALED), ENOMEM);
  ASSERT_TRUE(completes(pair.a.send_cq(), 0));
  EXPECT_EQ(try_send(pair.a.qp(), numbered<Send>(1)).error, 0);
}

struct MisuseCqOverrun : VerbsTest {
  MisuseCqOverrun() {
    const Send write{.opcode = IBV_WR_RDMA_WRITE, .local = {source.sge(0, 8)}, .remote = sink.remote()};
    const std::vector<Send> list(2 * static_cast<std::size_t>(cq->cqe) + 2, write);
    EXPECT_EQ(try_send(pair.a.qp(), list).error, 0);
  }

  Cq cq = device.make_cq(3);
  Pair pair{device, {.send_cq = cq.get()}};
};

TEST_F(MisuseCqOverrun, RaisesCqError) {
  const auto event = device.async_event(IBV_EVENT_CQ_ERR);
  ASSERT_TRUE(event);
  EXPECT_EQ(event->element.cq, cq.get());
}

TEST_F(MisuseCqOverrun, IsFatalToTheQpThatCouldNotComplete) {
  const auto event = device.async_event(IBV_EVENT_QP_FATAL);
  ASSERT_TRUE(event);
  EXPECT_EQ(event->element.qp, pair.a.qp());
  EXPECT_EQ(pair.a.state(), IBV_QPS_ERR);
}

}  // namespace
}  // namespace cqpoll::test
