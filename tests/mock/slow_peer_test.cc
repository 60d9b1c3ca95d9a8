// A peer that is alive but held up in the middle of a post, as on a busy machine.
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>
#include <future>

#include "mock_verbs/fabric/descriptor.h"
#include "tests/conformance/verbs_fixture.h"

namespace cqpoll::test {
namespace {

constexpr std::size_t kPayload = 64;

// The child's, for its signal handler.
int socket_to_parent = -1;
void* payload = nullptr;

void wait_for_parent(int) {
  if (char go = 0; ::write(socket_to_parent, "", 1) != 1 || ::read(socket_to_parent, &go, 1) != 1)
    ::_exit(EXIT_FAILURE);
  ::mprotect(payload, kPayload, PROT_READ);
}

// Stalls where the device reads the payload, and exits with the status of the send.
[[noreturn]] void send_slowly(int socket, const Address& parent) noexcept {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  Device device;
  const Buffer& memory = device.add_buffer(kPayload);
  Endpoint endpoint(device, kImpatient);
  endpoint.connect(parent);
  const Address self = endpoint.address();
  if (char go = 0; ::write(socket, &self, sizeof(self)) < 0 || ::read(socket, &go, 1) != 1) ::_exit(EXIT_FAILURE);

  socket_to_parent = socket;
  payload = memory.data();
  std::signal(SIGSEGV, wait_for_parent);
  ::mprotect(payload, kPayload, PROT_NONE);
  ::_exit(endpoint.run({.local = {memory.sge()}}));
}

using SlowPeer = VerbsTest;

TEST_F(SlowPeer, IsWaitedForAndBothEndsAgreeOnWhatBecameOfItsSend) {
  std::array<int, 2> ends{};
  ASSERT_EQ(::socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()), 0);
  const mock::Descriptor ours(ends[0]);
  const mock::Descriptor theirs(ends[1]);
  const Buffer& inbox = device.add_buffer(kPayload, {.access = IBV_ACCESS_LOCAL_WRITE});
  Endpoint endpoint(device);
  const pid_t child = ::fork();
  if (child == 0) send_slowly(theirs.get(), endpoint.address());

  Address peer;
  ASSERT_TRUE(readable(ours.get()) && ::read(ours.get(), &peer, sizeof(peer)) > 0);
  endpoint.connect(peer);
  endpoint.receive({.id = 1, .local = {inbox.sge()}});
  ASSERT_EQ(::write(ours.get(), "", 1), 1);
  ASSERT_TRUE(readable(ours.get())) << "the peer did not stall";

  auto flushed = std::async(std::launch::async, [&] { endpoint.enter(IBV_QPS_ERR); });
  EXPECT_EQ(flushed.wait_for(2 * kBriefly), std::future_status::timeout);
  ASSERT_EQ(::write(ours.get(), "", 1), 1);
  flushed.get();

  EXPECT_TRUE(completes(endpoint.recv_cq(), 1));
  int status = -1;
  ASSERT_EQ(::waitpid(child, &status, 0), child);
  ASSERT_TRUE(WIFEXITED(status));
  EXPECT_EQ(WEXITSTATUS(status), IBV_WC_SUCCESS);
}

}  // namespace
}  // namespace cqpoll::test
