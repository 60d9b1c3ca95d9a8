// The device gives as many of each object, and as large a one, as it advertises.
#include <cqpoll/mock_gtest.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "tests/conformance/verbs_fixture.h"

namespace cqpoll::test {
namespace {

struct Advertised : mock::MockTest {
  Advertised() : MockTest({.machine = "[device mock0]\ndistinct_keys = yes"}) {}

  // Makes exactly `limit` objects, and sees that one more is refused.
  template <class Object, class Make>
  static std::vector<Object> make_all(int limit, Make make) {
    std::vector<Object> made;
    for (Object next(make()); next && std::ssize(made) <= limit; next.reset(make())) made.push_back(std::move(next));
    EXPECT_EQ(std::ssize(made), limit);
    EXPECT_EQ(errno, ENOMEM);
    return made;
  }

  Device device;
  const ibv_device_attr limits = device.limits();
  Buffer& buffer = device.add_buffer(4096);
};

TEST_F(Advertised, CompletionQueuesAndSharedReceiveQueues) {
  const auto cqs =
      make_all<Cq>(limits.max_cq, [&] { return ibv_create_cq(device.context(), 1024, nullptr, nullptr, 0); });
  ibv_srq_init_attr wanted{.attr = {.max_wr = 64, .max_sge = static_cast<std::uint32_t>(limits.max_srq_sge)}};
  const auto srqs = make_all<Srq>(limits.max_srq, [&] { return ibv_create_srq(device.pd(), &wanted); });

  const QpOptions on_the_last{.srq = srqs.back().get(), .send_cq = cqs.back().get(), .recv_cq = cqs.front().get()};
  Pair pair(device, on_the_last, on_the_last);
  post_receive(srqs.back().get(), {5, {buffer.sge()}});
  EXPECT_EQ(pair.a.run({.local = {buffer.sge(0, 8)}}), IBV_WC_SUCCESS);
  EXPECT_TRUE(completes(cqs.front().get(), 5));
}

TEST_F(Advertised, QueuePairsThatAreAllConnected) {
  const Cq cq = device.make_cq(16);
  const QpOptions options{.send_cq = cq.get(), .recv_cq = cq.get()};
  std::deque<Pair> pairs;
  while (2 * std::ssize(pairs) < limits.max_qp) pairs.emplace_back(device, options, options);
  EXPECT_EQ(pairs.back().a.run({.opcode = IBV_WR_RDMA_WRITE}), IBV_WC_SUCCESS);
}

TEST_F(Advertised, DomainsRegionsAndWindows) {
  const auto pds = make_all<Pd>(limits.max_pd - 1, [&] { return ibv_alloc_pd(device.context()); });
  const auto mrs = make_all<Mr>(limits.max_mr - 1, [&] { return ibv_reg_mr(device.pd(), buffer.data(), 8, 0); });
  make_all<Handle<ibv_mw, ibv_dealloc_mw>>(limits.max_mw, [&] { return ibv_alloc_mw(device.pd(), IBV_MW_TYPE_2); });
}

TEST_F(Advertised, LongestQueuesCanBeFilled) {
  const auto depth = static_cast<std::uint32_t>(limits.max_qp_wr);
  const auto sges = static_cast<std::uint32_t>(limits.max_sge);
  const Cq cq = device.make_cq(limits.max_cqe);
  const QpOptions longest{.cap = {depth, depth, sges, sges}, .send_cq = cq.get(), .recv_cq = cq.get()};
  Pair pair(device, longest, longest);
  const std::vector<ibv_sge> pieces(sges, buffer.sge(0, 1));
  for (std::uint32_t id = 0; id < depth; ++id) pair.b.receive({id, pieces});
  for (std::uint32_t id = 0; id < depth; ++id) pair.a.send({.id = id, .local = pieces});
  for (std::uint32_t count = 0; count < 2 * depth; ++count) ASSERT_EQ(next_completion(cq.get()).status, IBV_WC_SUCCESS);

  const Srq srq = device.make_srq(static_cast<std::uint32_t>(limits.max_srq_wr), sges);
  for (int count = 0; count < limits.max_srq_wr; ++count) post_receive(srq.get(), {0, pieces});
}

// The peer has to map the far part of this process's shared memory by itself.
TEST(AdvertisedToAPeer, QueueBeyondTheFirstGigabytesTakesItsMessages) {
  const mock::TestFabric fabric;
  std::array<int, 2> ends{};
  ASSERT_EQ(::socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), 0);
  const pid_t child = ::fork();
  ::close(ends[child != 0]);  // So one side does not wait for ever if the other fails.
  Device device;
  Buffer& buffer = device.add_buffer(4096, {.access = IBV_ACCESS_LOCAL_WRITE});
  std::vector<Cq> ballast;
  while (child != 0 && ballast.size() < 10) ballast.push_back(device.make_cq(device.limits().max_cqe));
  Endpoint end(device, {.cap = {1024, 1024, 1, 1}});
  Address peer;
  ASSERT_EQ(::write(ends[child == 0], &end.address(), sizeof(peer)), sizeof(peer));
  ASSERT_EQ(::read(ends[child == 0], &peer, sizeof(peer)), sizeof(peer));
  end.connect(peer);
  if (child == 0) {
    buffer.store(pattern(buffer.size()));
    ::_exit(end.run({.local = {buffer.sge()}}));
  }
  end.receive({1, {buffer.sge()}});
  EXPECT_TRUE(completes(end.recv_cq(), 1));
  EXPECT_EQ(buffer.bytes(), pattern(buffer.size()));
  int status = -1;
  ::waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace cqpoll::test
