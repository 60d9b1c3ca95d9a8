#include "tests/mock/instrumented.h"

namespace cqpoll::test {
namespace {

struct Bandwidth : Instrumented {
  Bandwidth() : Instrumented({.machine = "[device slow]\n[port 1]\nbandwidth = 400K"}) {}
};

// Only the lower bound is a promise. The two queue pairs share the port.
TEST_F(Bandwidth, PortPassesNoMoreThanItsBytesInASecond) {
  std::array<Endpoint, 4> ends{Endpoint(device), Endpoint(device), Endpoint(device), Endpoint(device)};
  for (std::size_t end = 0; end < ends.size(); ++end) ends[end].connect(ends[end ^ 1].address());
  const auto start = std::chrono::steady_clock::now();
  for (std::uint64_t id = 0; id < 10; ++id) {
    ASSERT_EQ(try_send(ends[id % 2 * 2].qp(), {{IBV_WR_RDMA_WRITE, id, {source.sge()}, sink.remote()}}).error, 0);
  }
  for (std::uint64_t id = 0; id < 10; ++id) EXPECT_TRUE(completes(ends[id % 2 * 2].send_cq(), id));
  EXPECT_GE(std::chrono::steady_clock::now() - start, std::chrono::milliseconds(100));
  EXPECT_EQ(sink.bytes(), source.bytes());
}

}  // namespace
}  // namespace cqpoll::test
