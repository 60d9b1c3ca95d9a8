// Each thing that chaos does, seen to happen.
#include <set>

#include "tests/mock/instrumented.h"

namespace cqpoll::test {
namespace {

constexpr std::uint32_t kRounds = 300;

struct Chaos : Instrumented {
  Chaos() : Instrumented({.chaos_seed = 1}) {}
};

TEST_F(Chaos, RequestsAreExecutedAfterThePostReturns) {
  Pair pair(device);
  bool deferred = false;
  for (std::uint32_t round = 0; round < kRounds && !deferred; ++round) {
    sink.store(Bytes(64));
    pair.a.send(write());
    deferred = std::atomic_ref(sink.data()[63]).load() == 0;
    ASSERT_TRUE(completes(pair.a.send_cq(), 0));
  }
  EXPECT_TRUE(deferred);
}

TEST_F(Chaos, ReplyOvertakesTheCompletionOfItsRequestButEachQueueKeepsItsOrder) {
  const Cq cq = device.make_cq(8);
  Pair pair(device, {.send_cq = cq.get(), .recv_cq = cq.get()});
  std::set<bool> reply_came_first;
  for (std::uint32_t round = 0; round < kRounds; ++round) {
    ASSERT_EQ(try_receive(pair.b.qp(), {{1}, {2}}).error, 0);
    pair.a.receive({3});
    ASSERT_EQ(try_send(pair.a.qp(), {{.id = 1}, {.id = 2}}).error, 0);
    ASSERT_TRUE(completes(pair.b.recv_cq(), 1));
    ASSERT_TRUE(completes(pair.b.recv_cq(), 2));
    ASSERT_EQ(pair.b.run({}), IBV_WC_SUCCESS);
    std::vector<std::uint64_t> order(3);
    for (std::uint64_t& id : order) id = next_completion(cq.get()).wr_id;
    reply_came_first.insert(order[0] == 3);
    std::erase(order, 3);
    ASSERT_EQ(order, (std::vector<std::uint64_t>{1, 2}));
  }
  EXPECT_EQ(reply_came_first.size(), 2U);
}

TEST_F(Chaos, EventsComeLateButComeAll) {
  const Channel channel = device.make_channel();
  Endpoint endpoint(device, {.channel = channel.get()});
  endpoint.enter(IBV_QPS_INIT);
  endpoint.enter(IBV_QPS_ERR);  // a flush is never deferred, so only its event can be late
  bool late = false;
  for (std::uint32_t round = 0; round < kRounds; ++round) {
    ASSERT_EQ(ibv_req_notify_cq(endpoint.recv_cq(), 0), 0);
    endpoint.receive();
    ASSERT_TRUE(try_completion(endpoint.recv_cq()));
    late = late || !readable(channel->fd, {});
    ASSERT_EQ(cq_event(channel.get()), endpoint.recv_cq());
  }
  EXPECT_TRUE(late);
}

TEST_F(Chaos, QpNumberIsUsedAgainAtOnce) {
  const std::uint32_t first = Endpoint(device).qp()->qp_num;
  EXPECT_EQ(Endpoint(device).qp()->qp_num, first);
}

TEST_F(Chaos, FailedCompletionKeepsOnlyTheFieldsThatArePromised) {
  Pair pair(device);
  pair.a.receive({7});
  pair.a.enter(IBV_QPS_ERR);
  const ibv_wc flushed = next_completion(pair.a.recv_cq());
  EXPECT_EQ(flushed.wr_id, 7U);
  EXPECT_EQ(flushed.status, IBV_WC_WR_FLUSH_ERR);
  EXPECT_EQ(flushed.qp_num, pair.a.qp()->qp_num);
  EXPECT_EQ(flushed.opcode & IBV_WC_RECV, 0);
  EXPECT_NE(flushed.byte_len, 0U);
}

// How many polls each completion hides from, and the garbage in it.
std::vector<std::uint32_t> schedule_of(std::uint64_t seed) {
  const mock::TestFabric fabric({.chaos_seed = seed});
  const Device device;
  Pair pair(device);
  std::vector<std::uint32_t> schedule;
  for (int round = 0; round < 50; ++round) {
    pair.b.receive();
    pair.a.run({});
    ibv_wc completion{};
    while (ibv_poll_cq(pair.b.recv_cq(), 1, &completion) == 0) schedule.push_back(0);
    schedule.push_back(completion.imm_data);
  }
  return schedule;
}

TEST(ChaosSeed, FixesTheSchedule) {
  EXPECT_EQ(schedule_of(5), schedule_of(5));
  EXPECT_NE(schedule_of(5), schedule_of(6));
}

}  // namespace
}  // namespace cqpoll::test
