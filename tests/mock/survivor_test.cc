// A peer that is killed or stopped at each instruction of a post, found by single-stepping it.
#include <sched.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>
#include <cstdlib>
#include <set>

#include "mock_verbs/fabric/descriptor.h"
#include "tests/conformance/verbs_fixture.h"

namespace cqpoll::test {
namespace {

constexpr std::size_t kLarge = 64 * 1024;

struct Operation {
  const char* name;
  ibv_wr_opcode opcode;
  std::size_t size;
};

struct Greeting {
  Address address;
  Remote memory;
};

// A child process, connected to `endpoint`, that stands just before it posts `operation`.
class SteppedPeer {
 public:
  SteppedPeer(Endpoint& endpoint, Remote target, const Operation& operation) {
    std::array<int, 2> ends{};
    EXPECT_EQ(::socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()), 0);
    const mock::Descriptor ours(ends[0]);
    const mock::Descriptor theirs(ends[1]);
    pid_ = ::fork();
    if (pid_ == 0) live(theirs.get(), {endpoint.address(), target}, operation);
    EXPECT_TRUE(readable(ours.get()) && ::read(ours.get(), &greeting_, sizeof(greeting_)) > 0);
    endpoint.connect(greeting_.address);
    EXPECT_EQ(::write(ours.get(), "", 1), 1);
    EXPECT_EQ(next_signal(), SIGSTOP) << "the peer could not be traced";
  }
  ~SteppedPeer() { kill(); }

  Remote memory() const { return greeting_.memory; }

  // Returns how many of them there were before the post was over.
  std::size_t step(std::size_t instructions) const {
    std::size_t done = 0;
    while (done < instructions && ::ptrace(PTRACE_SINGLESTEP, pid_, 0, 0) == 0 && next_signal() == SIGTRAP) ++done;
    return done;
  }
  void finish_post() const { EXPECT_TRUE(::ptrace(PTRACE_CONT, pid_, 0, 0) == 0 && next_signal() == SIGSTOP); }
  // Tracing holds one thread; this holds the mock's own too.
  void stop_every_thread() const {
    EXPECT_TRUE(::ptrace(PTRACE_CONT, pid_, 0, SIGSTOP) == 0 && next_signal() == SIGSTOP);
  }
  void resume_every_thread() const { ::kill(pid_, SIGCONT); }

  void kill() {
    if (pid_ > 0 && ::kill(pid_, SIGKILL) == 0) ::waitpid(std::exchange(pid_, 0), nullptr, 0);
  }

 private:
  [[noreturn]] static void live(int socket, const Greeting& parent, const Operation& operation) noexcept {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    Device device;
    Buffer& memory = device.add_buffer(kLarge);
    memory.store(Bytes(operation.size, 0xab));
    Endpoint endpoint(device);
    endpoint.connect(parent.address);
    const Greeting self{endpoint.address(), memory.remote()};
    if (char go = 0; ::write(socket, &self, sizeof(self)) < 0 || ::read(socket, &go, 1) != 1) ::_exit(1);
    endpoint.run({.opcode = IBV_WR_RDMA_WRITE});  // so that the steps are not spent on first-time work

    ibv_sge sge = memory.sge(0, operation.size);
    ibv_send_wr request{.sg_list = &sge, .num_sge = 1, .opcode = operation.opcode, .send_flags = IBV_SEND_SIGNALED};
    request.wr.rdma = {parent.memory.address, parent.memory.rkey};
    if (operation.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
      request.wr.atomic = {parent.memory.address, 1, 0, parent.memory.rkey};
    ibv_send_wr* refused = nullptr;
    if (::ptrace(PTRACE_TRACEME, 0, 0, 0) != 0) ::_exit(1);
    ::raise(SIGSTOP);
    ibv_post_send(endpoint.qp(), &request, &refused);
    for (;;) ::raise(SIGSTOP);
  }

  int next_signal() const {
    int status = 0;
    return ::waitpid(pid_, &status, 0) == pid_ && WIFSTOPPED(status) ? WSTOPSIG(status) : 0;
  }

  pid_t pid_ = 0;
  Greeting greeting_;
};

// The peer's connection shares its receive queue, completion queue and memory with a healthy one.
struct Survivor {
  static constexpr std::uint64_t kReceives = 3;

  Survivor(Device& device, const Operation& operation)
      : memory(kLarge, {.pd = device.pd()}),
        inbox(kLarge, {.access = IBV_ACCESS_LOCAL_WRITE, .pd = device.pd()}),
        cq(device.make_cq(kReceives)),
        srq(device.make_srq(kReceives)),
        healthy(device, {}, {.srq = srq.get(), .recv_cq = cq.get()}),
        exposed(device, {.srq = srq.get(), .recv_cq = cq.get()}) {
    for (std::uint64_t id = 0; id < kReceives; ++id) post_receive(srq.get(), {id, {inbox.sge()}});
    peer.emplace(exposed, memory.remote(), operation);
  }

  void take_completions_up_to_the_healthy_one() {
    for (ibv_wc completion{}; completion.qp_num != healthy.b.qp()->qp_num;) {
      completion = next_completion(cq.get());
      EXPECT_TRUE(completed.insert(completion.wr_id).second) << "a receive completed twice";
    }
  }

  // Others go on, the peer's queue pair can be flushed and destroyed, and every receive completes exactly once.
  void expect_to_carry_on(const Buffer& scratch) {
    ASSERT_EQ(healthy.a.run({IBV_WR_ATOMIC_FETCH_AND_ADD, 0, {scratch.sge(0, 8)}, memory.remote()}), IBV_WC_SUCCESS);
    ASSERT_EQ(healthy.a.run({}), IBV_WC_SUCCESS);
    take_completions_up_to_the_healthy_one();
    exposed.enter(IBV_QPS_ERR);
    while (const auto late = try_completion(cq.get())) EXPECT_TRUE(completed.insert(late->wr_id).second);
    exposed.destroy_qp();
    while (completed.size() < kReceives) {
      healthy.a.send({.flags = 0});
      take_completions_up_to_the_healthy_one();
    }
    memory.deregister();
    inbox.deregister();
  }

  Buffer memory;
  Buffer inbox;
  Cq cq;
  Srq srq;
  Pair healthy;
  Endpoint exposed;
  std::optional<SteppedPeer> peer;
  std::set<std::uint64_t> completed;
};

struct AtEveryInstruction : VerbsTest, testing::WithParamInterface<Operation> {
  // On one CPU, a step needs no interrupt between processors and takes a third of the time.
  static void SetUpTestSuite() {
    cpu_set_t here{};
    CPU_SET(static_cast<std::size_t>(::sched_getcpu()), &here);
    ::sched_setaffinity(0, sizeof(here), &here);
  }

  // Stepping is slow, so all but an exhaustive run take an even sample.
  void for_each_instruction(const std::function<void(Survivor&)>& check) {
    const std::size_t count = Survivor(device, GetParam()).peer->step(1'000'000);
    ASSERT_GT(count, 100U);
    const std::size_t stride = std::getenv("CQPOLL_EXHAUSTIVE") != nullptr ? 1 : count / (count < 2000 ? 30 : 3);
    for (std::size_t at = 0; at < count && !HasFailure(); at += stride) {
      SCOPED_TRACE("after " + std::to_string(at) + " of " + std::to_string(count) + " instructions");
      Survivor survivor(device, GetParam());
      survivor.peer->step(at);
      check(survivor);
    }
  }
};

TEST_P(AtEveryInstruction, KilledPeerWedgesNobody) {
  for_each_instruction([&](Survivor& survivor) {
    survivor.peer->kill();
    survivor.expect_to_carry_on(sink);
  });
}

TEST_P(AtEveryInstruction, StoppedPeerWedgesNobodyAndTouchesNothingWhenItContinues) {
  for_each_instruction([&](Survivor& survivor) {
    survivor.expect_to_carry_on(sink);
    const std::pair before(survivor.memory.bytes(), survivor.inbox.bytes());
    survivor.peer->finish_post();
    EXPECT_FALSE(try_completion(survivor.cq.get()));
    EXPECT_TRUE(before == std::pair(survivor.memory.bytes(), survivor.inbox.bytes()));
  });
}

INSTANTIATE_TEST_SUITE_P(Peer, AtEveryInstruction,
                         testing::Values(Operation{"SmallSend", IBV_WR_SEND, 64},
                                         Operation{"LargeSend", IBV_WR_SEND, kLarge},
                                         Operation{"WriteWithImmediate", IBV_WR_RDMA_WRITE_WITH_IMM, 64},
                                         Operation{"Atomic", IBV_WR_ATOMIC_FETCH_AND_ADD, 8}),
                         [](const auto& each) { return each.param.name; });

using OnTheAgentPath = VerbsTest;

TEST_F(OnTheAgentPath, StoppedTargetMakesTheOperationWait) {
  Endpoint endpoint(device, kImpatient);
  const SteppedPeer peer(endpoint, sink.remote(), {"", IBV_WR_RDMA_WRITE, 8});
  peer.stop_every_thread();
  endpoint.send({IBV_WR_RDMA_READ, 1, {sink.sge(0, 8)}, peer.memory()});
  EXPECT_FALSE(try_completion(endpoint.send_cq(), 2 * kBriefly));
  peer.resume_every_thread();
  EXPECT_TRUE(completes(endpoint.send_cq(), 1));
  EXPECT_EQ(sink.bytes(0, 8), Bytes(8, 0xab));
}

}  // namespace
}  // namespace cqpoll::test
