// cqpoll in a process that it does not own. A test that changes the process runs in a child.
#include <dlfcn.h>
#include <fcntl.h>
#include <gflags/gflags.h>
#include <sched.h>
#include <sys/mman.h>

#include <locale>

#include "cqpoll/flags.h"
#include "tests/support/on_mock.h"

namespace cqpoll::test {
namespace {

struct Guest : OnMock {
  Guest() { GTEST_FLAG_SET(death_test_style, "threadsafe"); }

  static void in_a_new_process(const std::function<bool()>& holds) {
    EXPECT_EXIT(std::exit(holds() ? 0 : 1), testing::ExitedWithCode(0), "");
  }
};

TEST_F(Guest, TwoPlugInsEachUseTheirOwnCopyHoweverTheyAreLoaded) {
  for (const int scope : {RTLD_LOCAL, RTLD_GLOBAL}) {
    in_a_new_process([scope] {
      std::vector<bool (*)()> plugins;
      for (const char* path : {CQPOLL_TWIN_PLUGIN, CQPOLL_TWIN_PLUGIN ".copy"}) {
        plugins.push_back(reinterpret_cast<bool (*)()>(::dlsym(::dlopen(path, RTLD_NOW | scope), "echo_once")));
      }
      for (int round = 0; round < 10; ++round) {
        if (!plugins[0]() || !plugins[1]()) return false;
      }
      return true;
    });
  }
}

TEST_F(Guest, NoDescriptorOfOursTakesTheNumberOfAClosedStandardStream) {
  for (const bool closes_late : {false, true}) {
    in_a_new_process([closes_late] {
      const auto close_all = [] { ::close_range(STDIN_FILENO, STDERR_FILENO, 0); };
      if (!closes_late) close_all();
      const Host host(Waiting::event);
      const Listener listener = host.echo();
      if (closes_late) close_all();
      Observer observer;
      const Connection connection = host.transport.connect(listener.address(), observer.handlers());
      return std::ranges::all_of(std::array{"0", "1", "2"}, [](const char* number) {
        return std::filesystem::read_symlink(std::string("/proc/self/fd/") + number) == "/dev/null";
      });
    });
  }
}

TEST_F(Guest, PinnedMainThreadDoesNotConfineThePollers) {
  cpu_set_t allowed;
  ::sched_getaffinity(0, sizeof(allowed), &allowed);
  if (CPU_COUNT(&allowed) < 2) GTEST_SKIP() << "needs two CPUs";
  in_a_new_process([&] {
    std::vector<int> cpus;
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
      if (CPU_ISSET(cpu, &allowed)) cpus.push_back(cpu);
    }
    cpu_set_t only_first;
    CPU_ZERO(&only_first);
    CPU_SET(cpus[0], &only_first);
    ::sched_setaffinity(0, sizeof(only_first), &only_first);
    std::vector<int> of_two_pollers = PollerGroup({.pollers = 2}).cpus();
    return of_two_pollers[0] != of_two_pollers[1] && PollerGroup({.cpus = {cpus[1]}}).cpus()[0] == cpus[1];
  });
}

TEST_F(Guest, LocaleThatGroupsDigitsDoesNotChangeACpuList) {
  struct Grouping : std::numpunct<char> {
    std::string do_grouping() const override { return "\3"; }
  };
  const gflags::FlagSaver flags;
  gflags::SetCommandLineOption("urma_poller_cpus", "0,1,2-3,100");
  const std::locale before = std::locale::global(std::locale(std::locale(), new Grouping));
  const Error error = error_of([] { EXPECT_EQ(options_from_flags().groups[0].cpus, (std::vector{0, 1, 2, 3, 100})); });
  std::locale::global(before);
  EXPECT_FALSE(error) << error.what();
}

TEST_F(Guest, ReadOnlyMappingIsSentWithoutACopy) {
  const std::string text = random_text(1 << 16, 1);
  void* mapping = ::mmap(nullptr, text.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  text.copy(static_cast<char*>(mapping), text.size());
  ::mprotect(mapping, text.size(), PROT_READ);
  {
    const std::span bytes(static_cast<const std::byte*>(mapping), text.size());
    Peers peers(Waiting::event);
    const Memory memory = peers.client_host.transport.register_memory(bytes);
    peers.client.send(memory.message(bytes));
    EXPECT_TRUE(peers.at_server.next_text() == text);
  }
  ::munmap(mapping, text.size());
}

}  // namespace
}  // namespace cqpoll::test
