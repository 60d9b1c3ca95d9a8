// Each test ends a child process in some way. The mock is strict, and its provider shuts down in an exit handler, so
// the mock reports any device call that comes after that handler.
#include <cxxabi.h>
#include <dlfcn.h>
#include <glog/logging.h>
#include <sys/syscall.h>

#include <fstream>

#include "cqpoll/scope.h"
#include "cqpoll/verbs_source.h"
#include "tests/conformance/verbs_fixture.h"
#include "tests/support/on_mock.h"

namespace {
std::atomic<bool> atexit_fails{false};
}

extern "C" int atexit(void (*handler)()) noexcept {
  const auto call = [](void* function) { reinterpret_cast<void (*)()>(function)(); };
  return atexit_fails ? -1 : abi::__cxa_atexit(call, reinterpret_cast<void*>(handler), &atexit_fails);
}

namespace cqpoll::test {
namespace {

using testing::ExitedWithCode;

// Matches a child's standard error if it contains `words` and reports no misuse, failure or unfinished device call.
// A warning of a stuck poller must be there exactly if `is_stuck` is set.
struct Clean {
  using is_gtest_matcher = void;
  bool MatchAndExplain(const std::string& text, std::ostream* /*unused*/) const {
    const auto has = [&](const char* part) { return text.find(part) != std::string::npos; };
    return !has("misuse") && !has("Failure") && has(words) && has("blocking") == is_stuck && !has("has not returned");
  }
  void DescribeTo(std::ostream* out) const { *out << "is clean, and has '" << words << "'"; }
  void DescribeNegationTo(std::ostream* out) const { *out << "is not clean"; }

  const char* words = "";
  bool is_stuck = false;
};

// Use this in a child process, where a failed EXPECT would not fail the test.
void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "Failure: %s\n", what);
  std::_Exit(99);
}

[[noreturn]] void wait_for_the_end() {
  for (;;) ::pause();
}

struct AtExit {
  ~AtExit() { action(); }
  std::function<void()> action;
};

struct Exit : OnMockInEveryMode {
  Exit() { GTEST_FLAG_SET(death_test_style, "threadsafe"); }

  // The traffic is still running during exit(), because exit() does not destroy this fixture.
  Traffic& start_traffic() {
    fabric.inject("exithook");
    return traffic.emplace(GetParam());
  }

  void expect_exit(int status, const std::function<void()>& scenario, Clean output = {}) {
    EXPECT_EXIT(scenario(), ExitedWithCode(status), testing::Matcher<const std::string&>(output));
  }

  std::optional<Traffic> traffic;
};
IN_EVERY_WAITING_MODE(Exit);

TEST_P(Exit, UnderTrafficOnADeadFabricNeedsNoShutdown) {
  for (int run = 0; run < (is_exhaustive() ? 67 : 2); ++run) {
    expect_exit(0, [&] {
      start_traffic();
      fabric.inject("blackhole");
      std::exit(0);
    });
  }
}

TEST_P(Exit, FromMainDuringAClose) {
  expect_exit(7, [&] {
    start_traffic().connection.close();
    std::exit(7);
  });
}

TEST_P(Exit, FromAnotherThreadDuringAClose) {
  expect_exit(7, [&] {
    start_traffic().connection.close();
    std::thread([] { std::exit(7); }).join();
  });
}

bool is_asleep(pid_t thread) {
  std::string line;
  std::getline(std::ifstream("/proc/self/task/" + std::to_string(thread) + "/stat"), line);
  return line.find(") S") != std::string::npos;
}

// A callback keeps the first exit() in cqpoll's handler until both calls wait. Otherwise the second thread could be
// descheduled until the first runs the other handlers, a race in glibc that docs/lifetimes.md excludes.
TEST_P(Exit, OnTwoThreadsAtOnceStopsThePollersBeforeTheProvidersHook) {
  for (int run = 0; run < (is_exhaustive() ? 200 : 10); ++run) {
    expect_exit(0, [&] {
      static std::atomic<int> ready{0};
      static std::array<std::atomic<pid_t>, 2> threads{};
      start_traffic().connection.poller().post([] {
        ++ready;
        comes_true([] { return threads[0] != 0 && threads[1] != 0 && std::ranges::all_of(threads, is_asleep); });
      });
      const auto exit_together = [](std::atomic<pid_t>* id) {
        const pid_t own_id = ::gettid();
        for (++ready; ready < 3;) continue;
        *id = own_id;
        std::exit(0);
      };
      for (std::atomic<pid_t>& id : threads) std::thread(exit_together, &id).detach();
      wait_for_the_end();
    });
  }
}

TEST_P(Exit, FromAHandlerDuringAClose) {
  expect_exit(7, [&] {
    start_traffic().in_handler([](Connection& connection) {
      connection.close();
      std::exit(7);
    });
    wait_for_the_end();
  });
}

TEST_P(Exit, WaitsForAThreadThatIsDestroyingDeviceObjects) {
  static constexpr int kMissedTheCall = 98;
  const auto exit_during_a_slow_destroy = [&](const std::string& delay) {
    static std::size_t cqs_at_first = 0;
    static Signal all_is_destroyed;
    static const AtExit after_our_exit_handler{[&] {
      require(fabric.live().cqs < cqs_at_first, "exit() did not wait for the destroy call");
      all_is_destroyed.wait();  // lets the mock report any device call that the main thread still makes
    }};
    start_traffic().client.runtime.stop();
    traffic->server.runtime.stop();
    cqs_at_first = fabric.live().cqs;
    fabric.inject("delay:" + delay + ",call=destroy_cq");
    std::thread([&] {
      require(comes_true([&] { return fabric.calls("destroy_cq") != 0; }), "no queue is being destroyed");
      if (fabric.live().cqs < cqs_at_first) std::_Exit(kMissedTheCall);
      std::exit(7);
    }).detach();
    traffic.reset();
    all_is_destroyed.raise();
    wait_for_the_end();
  };

  // On a slow machine the destroy call may return before exit() begins. Such a run shows nothing, so the test repeats
  // it with a longer delay.
  bool missed_the_call = true;
  const auto has_expected_status = [&](int status) {
    missed_the_call = ExitedWithCode(kMissedTheCall)(status);
    return missed_the_call || ExitedWithCode(7)(status);
  };
  for (const char* delay : {"100ms", "500ms", "2500ms"}) {
    EXPECT_EXIT(exit_during_a_slow_destroy(delay), has_expected_status, testing::Matcher<const std::string&>(Clean{}));
    if (!missed_the_call) break;
  }
  EXPECT_FALSE(missed_the_call);
}

TEST_P(Exit, StopsPollersAndFailsConnectionsBeforeAnyStaticDies) {
  expect_exit(3,
              [&] {
                start_traffic();
                static const AtExit newest{[&] {
                  require(traffic->client.runtime.group().state() == RunState::stopped, "the pollers are running");
                  require(!traffic->closed.empty(), "the connection was not told");
                  // The main thread, the mock's thread and ThreadSanitizer's thread may remain.
                  require(comes_true([] { return running_threads() <= 3; }), "threads are left");
                  std::fputs("checked", stderr);
                }};
                std::exit(3);
              },
              {"checked"});
}

TEST_P(Exit, StaticsThatDieLaterMayDoAnything) {
  expect_exit(4,
              [&] {
                static std::optional<Message> kept;
                static ResourceScope scope;
                static const AtExit oldest{[&] {
                  const std::uint64_t destroys = fabric.calls("destroy_qp") + fabric.calls("close_device");
                  require(kept->to_string() == traffic->large, "the pool is gone");
                  require(static_cast<bool>(traffic->connection.send(kept->share())), "a late send was taken");
                  require(error_of([&] { return traffic->server.echo(); }).code() == Errc::stopped, "a late listen");
                  require(error_of([] { Runtime(); }).code() == Errc::stopped, "a late start");
                  traffic->connection.close();
                  traffic->listener.close();
                  traffic.reset();
                  require(fabric.calls("destroy_qp") + fabric.calls("close_device") == destroys,
                          "the provider was called");
                  std::fputs("checked", stderr);
                }};
                kept.emplace(start_traffic().large);
                ibv_device** devices = ibv_get_device_list(nullptr);
                scope.adopt(ibv_open_device(*devices), ibv_close_device);
                ibv_free_device_list(devices);
                std::thread([] { std::exit(4); }).join();
              },
              {"checked"});
}

TEST_P(Exit, QueueOperationsAfterItAreHarmless) {
  expect_exit(5,
              [&] {
                static std::optional<PollerGroup> group;
                static std::array<Registration, 2> registrations;
                static const AtExit late{[] {
                  bool done = false;
                  registrations[0].remove([&] { done = true; });
                  registrations[0].remove({});
                  require(done && group->pollers()[0].post([] {}) == Errc::stopped && !group->stop(),
                          "a late operation");
                  std::fputs("checked", stderr);
                }};
                group.emplace(group_options(GetParam()));
                fabric.inject("exithook");
                // The device opens after the group starts, so the provider registers the newer exit handler.
                const Device device;
                const Channel channel = device.make_channel();
                const std::array<Cq, 2> queues{device.make_cq(4, channel.get()), device.make_cq(4, channel.get())};
                for (std::size_t i = 0; i < queues.size(); ++i) {
                  registrations[i] = group->pollers()[0].add(make_verbs_source(queues[i].get(), [](auto) {}));
                }
                std::thread([] { std::exit(5); }).join();
              },
              {"checked"});
}

TEST_P(Exit, FirstStatusWinsOverAHandlerThatExitsOnTheStop) {
  expect_exit(0, [&] {
    const auto give_up = [](Connection&, const Error&) { std::exit(1); };
    Traffic& flowing = start_traffic();
    const std::array kept{flowing.client.transport.connect(flowing.listener.address(), {.on_close = give_up}),
                          flowing.client.transport.connect(flowing.listener.address(), {.on_close = give_up})};
    std::exit(0);
  });
}

TEST_P(Exit, FirstStatusWinsOverAMainThatTheStopWakes) {
  expect_exit(7, [&] {
    Observer observer;
    Traffic& flowing = start_traffic();
    const Connection other = flowing.server.transport.connect(flowing.listener.address(), observer.handlers());
    flowing.in_handler([](Connection&) { std::exit(7); });
    observer.closed.take();
    std::exit(0);
  });
}

TEST_P(Exit, FirstStatusWinsOverAThreadThatAStaticJoins) {
  if (GetParam() != Waiting::event) GTEST_SKIP() << "this test takes 5 s and does not depend on the waiting mode";
  expect_exit(2, [&] {
    static Signal failed;
    static std::atomic<pid_t> exiting_thread{0};
    static const std::jthread rival([] {
      failed.wait();
      exiting_thread = ::gettid();
      std::exit(1);
    });
    // This handler holds up the stop until the rival thread sleeps inside its own exit(). cqpoll cannot intercept an
    // exit() that begins after the stop has finished.
    const auto wake_the_rival = [](Connection&, const Error&) {
      failed.raise();
      comes_true([] {
        std::string line;
        std::getline(std::ifstream("/proc/self/task/" + std::to_string(exiting_thread) + "/syscall"), line);
        return line.starts_with(std::to_string(SYS_clock_nanosleep) + " ");
      });
    };
    Traffic& flowing = start_traffic();
    const Connection kept = flowing.client.transport.connect(flowing.listener.address(), {.on_close = wake_the_rival});
    std::exit(2);
  });
}

TEST_P(Exit, IsNotHeldUpByAStuckHandlerAndLogsPastGlog) {
  struct Dead : google::LogSink {
    void send(google::LogSeverity, const char*, const char*, int, const google::LogMessageTime&, const char*,
              std::size_t) override {
      require(false, "glog was used at exit");
    }
  };
  expect_exit(6,
              [&] {
                PollerGroupOptions options = group_options(GetParam());
                options.poller.stuck_timeout = std::chrono::milliseconds(50);
                static PollerGroup group(options);
                Signal entered;
                group.pollers()[0].post([&] {
                  entered.raise();
                  wait_for_the_end();
                });
                entered.wait();
                Dead sink;
                google::AddLogSink(&sink);
                std::exit(6);
              },
              {"", true});
}

TEST_P(Exit, SilencesAPollerThatTheHostDrives) {
  expect_exit(8, [&] {
    fabric.inject("exithook");
    const Runtime runtime({.groups = {}});
    Poller poller(group_options(GetParam()).poller);
    std::thread([&] {
      for (;; std::this_thread::yield()) poller.poll_once();
    }).detach();
    const Transport transport(runtime, {poller.handle()}, on_path_under_test({}));
    const Listener listener = transport.listen(kAnyPort, [](Connection&, Message) {});
    const Connection connection = transport.connect(listener.address(), {});
    std::exit(8);
  });
}

TEST_P(Exit, HandlerThatCannotBeRegisteredIsReported) {
  expect_exit(0,
              [&] {
                atexit_fails = true;
                std::fputs(error_of([] { PollerGroup(); }).what(), stderr);
                atexit_fails = false;
                start_traffic();
                std::exit(0);
              },
              {"cannot register the exit handler"});
}

TEST_P(Exit, AfterAPlugInThatUsedUsWasClosed) {
  expect_exit(9, [&] {
    fabric.inject("exithook");
    // Use another thread, because the main thread's thread_locals would keep the plug-in loaded anyway.
    std::thread([] {
      for (int round = 0; round < 2; ++round) {
        void* plugin = ::dlopen(CQPOLL_PLUGIN, RTLD_NOW);
        require(plugin != nullptr, "the plug-in does not load");
        require(reinterpret_cast<bool (*)()>(::dlsym(plugin, "start_echoing"))(), "the plug-in does not work");
        ::dlclose(plugin);
      }
    }).join();
    const std::uint64_t sends = fabric.calls("post_send");
    require(comes_true([&] { return fabric.calls("post_send") > sends + 100; }), "its pollers have ended");
    std::exit(9);
  });
}

}  // namespace
}  // namespace cqpoll::test
