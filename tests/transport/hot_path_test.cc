// While polling, a message costs no allocation and no system call. A program of its own, as it replaces operator new.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <malloc.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "tests/transport/batches.h"

namespace {

thread_local std::size_t allocations = 0;

}  // namespace

[[gnu::noinline]] void* operator new(std::size_t size) {
  ++allocations;
  if (void* memory = std::malloc(size)) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*size*/) noexcept { std::free(memory); }

namespace cqpoll::test {
namespace {

// From here on, any system call of this thread but exit kills the process.
void forbid_system_calls() {
  sock_filter rules[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                         BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 0, 1),
                         BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
                         BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS)};
  const sock_fprog program{std::size(rules), rules};
  if (::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 || ::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) != 0) {
    std::abort();
  }
}

[[noreturn]] void echo_and_exit_with_allocations(std::size_t size, int depth) {
  const Runtime runtime({.groups = {}});
  Poller poller({.use_polling = true});
  const Transport transport(runtime, {poller.handle()}, on_path_under_test({}));
  const Listener listener =
      transport.listen(kAnyPort, [](Connection& peer, Message request) { peer.send(std::move(request)); });
  const std::string request(size, 'x');
  // A send queue gets its space when a message first has to wait. One extra request makes that happen in the warm-up.
  int replies = 0;
  const auto send_next = [&](Connection& peer, const Message&) {
    if (++replies > 1) peer.send(request);
  };
  const Connection connection = transport.start_connect(listener.address(), {.on_message = send_next});
  for (int i = 0; i < depth + 1; ++i) connection.send(request);
  while (replies < 20'000) poller.poll_once();

  allocations = 0;
  forbid_system_calls();
  while (replies < 40'000) poller.poll_once();
  ::_exit(allocations == 0 ? 0 : 1);
}

TEST(HotPathDeathTest, LoneSmallMessage) {
  EXPECT_EXIT(echo_and_exit_with_allocations(64, 1), testing::ExitedWithCode(0), "");
}

TEST(HotPathDeathTest, PackedSmallMessages) {
  EXPECT_EXIT(echo_and_exit_with_allocations(64, 100), testing::ExitedWithCode(0), "");
}

TEST(HotPathDeathTest, MessageOfSeveralBuffers) {
  EXPECT_EXIT(echo_and_exit_with_allocations(30'000, 2), testing::ExitedWithCode(0), "");
}

TEST(Heap, BatchAllocatesNothingForItsPieces) {
  const Runtime runtime({.groups = {}});
  Poller poller({.use_polling = true});
  const Transport transport(runtime, {poller.handle()}, on_path_under_test({}));
  const Listener listener = transport.listen(kAnyPort, [](Connection&, const Message&) {});
  const Connection connection = transport.start_connect(listener.address(), {});
  Scattered pages(transport, transport, 20'000, 64);
  for (int round = 0; round < 3; ++round) {
    ASSERT_FALSE(pages.write(connection, pages.batch("landed")));
    allocations = 0;
    while (pages.outcomes.empty()) poller.poll_once();
    const std::size_t on_the_poller = allocations;
    EXPECT_TRUE(round < 2 || on_the_poller == 0) << on_the_poller;
    ASSERT_TRUE(pages.succeeds());
  }
}

TEST(Heap, SendQueueIsFreedAfterABurst) {
  const auto heap_bytes = [] { return ::mallinfo2().uordblks + ::mallinfo2().hblkhd; };
  for (const int burst : {4000, 50'000}) {
    std::atomic<int> received{0};
    const Host host(Waiting::event, {.peer_timeout = std::chrono::seconds(2)});
    const Listener listener = host.transport.listen(kAnyPort, [&](Connection&, const Message&) { ++received; });
    Blockade not_open_yet(host.runtime.background());
    const Connection connection = host.transport.start_connect(listener.address(), {});
    for (int i = 0; i < burst; ++i) ASSERT_FALSE(connection.send("x"));
    connection.poller().synchronize();
    const std::size_t at_the_peak = heap_bytes();
    not_open_yet.release();
    ASSERT_TRUE(comes_true([&] { return received == burst; }));
    EXPECT_TRUE(comes_true([&] { return heap_bytes() + burst * sizeof(Message) / 2 < at_the_peak; })) << burst;
  }
}

}  // namespace
}  // namespace cqpoll::test
