// A reply proves to a program that its request was delivered. Strict mode then lets it have the buffer back.
#include <sys/socket.h>
#include <sys/wait.h>

#include "tests/mock/instrumented.h"

namespace cqpoll::test {
namespace {

struct Reply : Instrumented {
  // Returns when the request is in `sink`, but before the peer has polled it.
  void send_request(unsigned flags = 0) {
    pair.b.receive({1, {sink.sge()}});
    pair.a.send({.id = 7, .local = {source.sge(0, 64)}, .flags = flags});
    ASSERT_TRUE(has_arrived());
  }
  static void send_reply(Pair& over, const std::vector<ibv_sge>& from = {}, const std::vector<ibv_sge>& into = {}) {
    over.a.receive({2, into});
    ASSERT_EQ(over.b.run({.local = from}), IBV_WC_SUCCESS);
  }
  void change_buffer() { source.data()[0] ^= 1; }
  // A later completion of the same queue is the last moment at which the request could be checked.
  void retire_request() { ASSERT_EQ(pair.a.run({.opcode = IBV_WR_RDMA_WRITE}), IBV_WC_SUCCESS); }
  testing::AssertionResult is_clean() {
    const std::vector<std::string> misuses = fabric.take_misuses();
    return testing::AssertionResult(misuses.empty()) << testing::PrintToString(misuses);
  }

  Buffer& answer = device.add_buffer(4096);
  Buffer& flag = device.add_buffer(4096);
  Pair pair{device};
};

TEST_F(Reply, OnTheSameQueuePairFreesTheBuffer) {
  send_request();
  send_reply(pair);
  ASSERT_TRUE(completes(pair.a.recv_cq(), 2));
  change_buffer();
  retire_request();
  EXPECT_TRUE(is_clean());
}

TEST_F(Reply, OnAnotherQueuePairFreesTheBufferOfASignalledSendToo) {
  Pair other(device);
  send_request(IBV_SEND_SIGNALED);
  send_reply(other);
  ASSERT_TRUE(completes(other.a.recv_cq(), 2));
  change_buffer();
  EXPECT_TRUE(completes(pair.a.send_cq(), 7));
  EXPECT_TRUE(is_clean());
}

TEST_F(Reply, ThatThePeerWritesFreesTheBuffer) {
  send_request();
  ASSERT_EQ(pair.b.run({IBV_WR_RDMA_WRITE, 0, {answer.sge(0, 8)}, flag.remote()}), IBV_WC_SUCCESS);
  change_buffer();
  retire_request();
  EXPECT_TRUE(is_clean());
}

TEST_F(Reply, ThatIsReadFromThePeerFreesTheBuffer) {
  Pair other(device);
  send_request();
  ASSERT_EQ(other.a.run({IBV_WR_RDMA_READ, 0, {flag.sge(0, 8)}, sink.remote()}), IBV_WC_SUCCESS);
  change_buffer();
  retire_request();
  EXPECT_TRUE(is_clean());
}

TEST_F(Reply, LetsTheMemoryBeDeregistered) {
  send_request();
  send_reply(pair);
  ASSERT_TRUE(completes(pair.a.recv_cq(), 2));
  source.deregister();
  EXPECT_TRUE(is_clean());
}

TEST_F(Reply, MayBeReceivedIntoTheRequestsBuffer) {
  send_request(IBV_SEND_SIGNALED);
  send_reply(pair, {answer.sge(0, 64)}, {source.sge()});
  EXPECT_TRUE(completes(pair.a.send_cq(), 7));
  EXPECT_TRUE(completes(pair.a.recv_cq(), 2));
  EXPECT_EQ(source.bytes(0, 64), answer.bytes(0, 64));
  EXPECT_TRUE(is_clean());
}

TEST_F(Reply, DoesNotExcuseAChangeBeforeItIsPolled) {
  send_request();
  send_reply(pair);
  change_buffer();
  ASSERT_TRUE(completes(pair.a.recv_cq(), 2));
  EXPECT_TRUE(diagnosed({"wr_id 7", "changed"}));
}

TEST_F(Reply, IsNoMessageThatArrivedBeforeTheRequest) {
  send_reply(pair);
  Send unsignalled = write(7);
  unsignalled.flags = 0;
  pair.a.send(unsignalled);
  ASSERT_TRUE(has_arrived());
  ASSERT_TRUE(completes(pair.a.recv_cq(), 2));
  change_buffer();
  retire_request();
  EXPECT_TRUE(diagnosed({"wr_id 7", "changed"}));
}

TEST_F(Reply, IsNotNeededForWhatAFencedReadFills) {
  fabric.inject("delay:10ms,nth=1");
  pair.a.send({IBV_WR_RDMA_READ, 1, {answer.sge(0, 64)}, source.remote(), 0});
  pair.a.send({IBV_WR_RDMA_WRITE, 2, {answer.sge(0, 64)}, flag.remote(), IBV_SEND_FENCE});
  ASSERT_EQ(pair.a.run({IBV_WR_RDMA_WRITE, 3, {answer.sge(0, 64)}, sink.remote()}), IBV_WC_SUCCESS);
  EXPECT_EQ(sink.bytes(0, 64), source.bytes(0, 64));
  EXPECT_TRUE(is_clean());
}

template <class Value>
Value exchange_over(int socket, const Value& mine) {
  Value theirs{};
  EXPECT_EQ(::write(socket, &mine, sizeof(mine)), sizeof(mine));
  EXPECT_EQ(::read(socket, &theirs, sizeof(theirs)), sizeof(theirs));
  return theirs;
}

// The parameter says whether the peer polls the request before it answers over the socket.
struct ReplyOverASocket : mock::MockTest, testing::WithParamInterface<bool> {};
INSTANTIATE_TEST_SUITE_P(Peer, ReplyOverASocket, testing::Bool());

TEST_P(ReplyOverASocket, FreesTheBufferOnlyIfThePeerCanHaveSeenTheRequest) {
  std::array<int, 2> ends{};
  ASSERT_EQ(::socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), 0);
  const pid_t child = ::fork();
  const int socket = ends[child == 0 ? 0 : 1];
  Device device;
  Buffer& buffer = device.add_buffer(4096);
  Endpoint end(device);
  end.connect(exchange_over(socket, end.address()));
  if (child == 0) {
    end.receive({1, {buffer.sge()}});
    const bool has_arrived = GetParam() ? completes(end.recv_cq(), 1)
                                        : eventually([&] { return std::atomic_ref(buffer.data()[63]).load() != 0; });
    exchange_over(socket, 'a');
    exchange_over(socket, 'b');
    ::_exit(has_arrived ? 0 : 1);
  }
  buffer.store(pattern(64));
  end.send({.local = {buffer.sge(0, 64)}, .flags = 0});
  exchange_over(socket, 'a');
  EXPECT_EQ(fabric.take_misuses().size(), 0);
  end.send({.opcode = IBV_WR_RDMA_WRITE, .id = 2});
  buffer.data()[0] ^= 1;
  EXPECT_TRUE(completes(end.send_cq(), 2));
  EXPECT_EQ(fabric.take_misuses().size(), GetParam() ? 0 : 1);
  exchange_over(socket, 'b');
  int status = -1;
  ::waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  for (const int each : ends) ::close(each);
}

}  // namespace
}  // namespace cqpoll::test
