// Connections between two processes. The peer is this executable run again, as a fork would inherit an open device.
#include <fcntl.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <stdexcept>
#include <string>
#include <string_view>

#include "tests/conformance/verbs_fixture.h"

namespace cqpoll::test {
namespace {

constexpr char kPeerVariable[] = "CQPOLL_CONFORMANCE_PEER";
constexpr std::size_t kPeerSize = 64 * 1024;
constexpr std::size_t kAdditions = 200;

// The two processes talk over a socket pair, which gives the tests a view of the peer that does not rest on verbs.
enum class Command : char { show_memory, echo, add };

struct Greeting {
  Address address;
  Remote memory;
};

void require(bool condition, const char* complaint) {
  if (!condition) throw std::runtime_error(complaint);
}

void put(int socket, const void* data, std::size_t size) {
  require(send(socket, data, size, MSG_NOSIGNAL) == static_cast<ssize_t>(size), "the other process is gone");
}

bool get(int socket, void* data, std::size_t size) { return recv(socket, data, size, 0) == static_cast<ssize_t>(size); }

void add_ones(Endpoint& endpoint, const Buffer& result, Remote counter) {
  const Send add{
      .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .local = {result.sge(8, 8)}, .remote = counter, .compare_add = 1};
  for (std::size_t i = 0; i < kAdditions; ++i) require(endpoint.run(add) == IBV_WC_SUCCESS, "an addition failed");
}

// The peer's whole life. Between commands it blocks on the socket and makes no verbs call.
void serve(int socket) {
  Device device;
  const Buffer& memory = device.add_buffer(kPeerSize);
  const Channel channel = device.make_channel();
  Endpoint endpoint(device, {.channel = channel.get()});
  Greeting test;
  require(get(socket, &test, sizeof test), "no greeting came");
  endpoint.connect(test.address);
  const Greeting self{endpoint.address(), memory.remote()};
  put(socket, &self, sizeof self);

  for (Command command{}; get(socket, &command, sizeof command);) {
    if (command == Command::show_memory) {
      put(socket, memory.data(), memory.size());
    } else if (command == Command::add) {
      add_ones(endpoint, memory, test.memory);
      put(socket, &command, sizeof command);
    } else {
      require(ibv_req_notify_cq(endpoint.recv_cq(), 0) == 0, "arming failed");
      endpoint.receive({.local = {memory.sge()}});
      require(cq_event(channel.get()) == endpoint.recv_cq(), "no event came");
      const ibv_wc message = next_completion(endpoint.recv_cq());
      require(message.status == IBV_WC_SUCCESS, "the receive failed");
      require(endpoint.run({.local = {memory.sge(0, message.byte_len)}}) == IBV_WC_SUCCESS, "the echo failed");
    }
  }
}

// Takes the peer over before its first test would run, so that the suite needs no main() of its own.
class PeerRole : public testing::Environment {
  void SetUp() override {
    if (std::getenv(kPeerVariable) == nullptr) return;
    // A stopped peer would otherwise outlive a test that crashed.
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    try {
      serve(STDIN_FILENO);
    } catch (const std::exception& error) {
      std::cerr << "peer process: " << error.what() << '\n';
      _exit(EXIT_FAILURE);
    }
    _exit(testing::UnitTest::GetInstance()->Failed() ? EXIT_FAILURE : EXIT_SUCCESS);
  }
};

[[maybe_unused]] const testing::Environment* const peer_role = testing::AddGlobalTestEnvironment(new PeerRole);

class PeerProcess {
 public:
  PeerProcess() {
    int ends[2] = {-1, -1};
    require(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) == 0, "socketpair failed");
    socket_ = ends[0];

    std::string program = "conformance-peer";
    std::string role = std::string(kPeerVariable) + "=1";
    char* arguments[] = {program.data(), nullptr};
    std::vector<char*> environment{role.data()};
    for (char** entry = environ; *entry != nullptr; ++entry) {
      // An inherited filter or shard could leave the peer with no test, and then no environment is set up.
      if (!std::string_view(*entry).starts_with("GTEST_")) environment.push_back(*entry);
    }
    environment.push_back(nullptr);

    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    const int error = posix_spawn(&pid_, "/proc/self/exe", &actions, nullptr, arguments, environment.data());
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    require(error == 0, "the peer process could not be started");
  }

  ~PeerProcess() {
    close(socket_);
    if (pid_ == 0) return;
    kill(pid_, SIGCONT);
    EXPECT_EQ(wait_status(0), 0) << "the peer process failed";
  }

  PeerProcess(const PeerProcess&) = delete;
  PeerProcess& operator=(const PeerProcess&) = delete;

  // Returns the peer's registered memory, once both ends are ready.
  Remote connect(Endpoint& endpoint, Remote memory) const {
    Greeting greeting{endpoint.address(), memory};
    put(socket_, &greeting, sizeof greeting);
    await(&greeting, sizeof greeting);
    endpoint.connect(greeting.address);
    return greeting.memory;
  }

  void tell(Command command) const { put(socket_, &command, sizeof command); }

  void await(void* reply, std::size_t size) const {
    require(readable(socket_) && get(socket_, reply, size), "the peer process did not answer");
  }

  Bytes memory(std::size_t size) const {
    Bytes bytes(kPeerSize);
    tell(Command::show_memory);
    await(bytes.data(), bytes.size());
    bytes.resize(size);
    return bytes;
  }

  void stop() const {
    kill(pid_, SIGSTOP);
    const int status = wait_status(WUNTRACED);
    require(WIFSTOPPED(status), "the peer process did not stop");
  }

  void resume() const { kill(pid_, SIGCONT); }

  void kill_and_reap() {
    kill(pid_, SIGKILL);
    wait_status(0);
    pid_ = 0;
  }

 private:
  int wait_status(int options) const {
    int status = -1;
    while (waitpid(pid_, &status, options) < 0 && errno == EINTR) {
    }
    return status;
  }

  int socket_ = -1;
  pid_t pid_ = 0;
};

struct TwoProcesses : VerbsTest {
  // Leaves the first word of the peer's memory at 42, and the rest of its first kSize bytes as in `source`.
  void expect_one_sided_operations_work() {
    source.store_word(30);
    ASSERT_EQ(endpoint.run({IBV_WR_RDMA_WRITE, 1, {source.sge()}, target}), IBV_WC_SUCCESS);
    ASSERT_EQ(endpoint.run({IBV_WR_RDMA_READ, 2, {sink.sge()}, target}), IBV_WC_SUCCESS);
    EXPECT_EQ(sink.bytes(), source.bytes());
    Send atomic{.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .local = {sink.sge(0, 8)}, .remote = target, .compare_add = 5};
    ASSERT_EQ(endpoint.run(atomic), IBV_WC_SUCCESS);
    EXPECT_EQ(sink.word(), 30U);
    atomic.opcode = IBV_WR_ATOMIC_CMP_AND_SWP;
    atomic.compare_add = 35;
    atomic.swap = 42;
    ASSERT_EQ(endpoint.run(atomic), IBV_WC_SUCCESS);
    EXPECT_EQ(sink.word(), 35U);
    source.store_word(42);
  }

  Channel channel = device.make_channel();
  Endpoint endpoint{device, {.channel = channel.get()}};
  PeerProcess peer;
  Remote target = peer.connect(endpoint, sink.remote());
};

TEST_F(TwoProcesses, MessagesTravelBothWaysAndRaiseEventsAtEachEnd) {
  Buffer& out = device.add_buffer(kPeerSize);
  const Buffer& in = device.add_buffer(kPeerSize);
  for (const std::size_t size : {std::size_t{1}, std::size_t{64}, std::size_t{4097}, kPeerSize}) {
    out.store(pattern(size, static_cast<std::uint32_t>(size)));
    ASSERT_EQ(ibv_req_notify_cq(endpoint.recv_cq(), 0), 0);
    endpoint.receive({.local = {in.sge()}});
    peer.tell(Command::echo);
    ASSERT_EQ(endpoint.run({.local = {out.sge(0, size)}}), IBV_WC_SUCCESS);
    ASSERT_EQ(cq_event(channel.get()), endpoint.recv_cq());
    const ibv_wc echo = next_completion(endpoint.recv_cq());
    ASSERT_EQ(echo.status, IBV_WC_SUCCESS);
    EXPECT_EQ(echo.byte_len, size);
    EXPECT_EQ(in.bytes(0, size), out.bytes(0, size));
    EXPECT_EQ(peer.memory(size), out.bytes(0, size));
  }
}

TEST_F(TwoProcesses, IdlePeerIsAValidOneSidedTarget) {
  expect_one_sided_operations_work();
  EXPECT_EQ(peer.memory(kSize), source.bytes());
}

TEST_F(TwoProcesses, StoppedPeerIsAValidOneSidedTarget) {
  peer.stop();
  expect_one_sided_operations_work();
  peer.resume();
  EXPECT_EQ(peer.memory(kSize), source.bytes());
}

TEST_F(TwoProcesses, AdditionsFromBothProcessesAreNeverLost) {
  Pair local(device);
  peer.tell(Command::add);
  add_ones(local.a, source, sink.remote());
  Command done{};
  peer.await(&done, sizeof done);
  // Read through the device, which orders this after the other process's additions.
  ASSERT_EQ(local.a.run({IBV_WR_RDMA_READ, 1, {source.sge(0, 8)}, sink.remote()}), IBV_WC_SUCCESS);
  EXPECT_EQ(source.word(), 2 * kAdditions);
}

TEST_F(TwoProcesses, PeersBoundsAreEnforced) {
  const Remote last_byte{target.address + kPeerSize - 1, target.rkey};
  EXPECT_EQ(endpoint.run({IBV_WR_RDMA_WRITE, 1, {source.sge(0, 2)}, last_byte}), IBV_WC_REM_ACCESS_ERR);
  EXPECT_EQ(peer.memory(kPeerSize).back(), 0);
}

struct KilledPeer : VerbsTest {
  // Under a second in all, yet long enough for a live peer on a busy machine.
  Endpoint endpoint{device, {.timeout = 15, .retry_count = 4}};
  PeerProcess peer;
  Remote target = peer.connect(endpoint, sink.remote());
};

TEST_F(KilledPeer, ShowsAsRetryExceededOnTheNextRequestAndNotBefore) {
  const Send write{IBV_WR_RDMA_WRITE, 1, {source.sge(0, 8)}, target};
  endpoint.receive({.id = 2});
  ASSERT_EQ(endpoint.run(write), IBV_WC_SUCCESS);
  peer.kill_and_reap();
  EXPECT_FALSE(try_completion(endpoint.recv_cq(), kBriefly));
  EXPECT_EQ(endpoint.run(write), IBV_WC_RETRY_EXC_ERR);
  EXPECT_TRUE(completes(endpoint.recv_cq(), 2, IBV_WC_WR_FLUSH_ERR));
}

TEST_F(KilledPeer, EndsASendThatWasWaitingForAReceive) {
  endpoint.send({.id = 1});
  ASSERT_FALSE(try_completion(endpoint.send_cq(), kBriefly));
  peer.kill_and_reap();
  EXPECT_TRUE(completes(endpoint.send_cq(), 1, IBV_WC_RETRY_EXC_ERR));
}

}  // namespace
}  // namespace cqpoll::test
