#include <glog/logging.h>
#include <infiniband/verbs.h>
#include <sys/wait.h>

#include <csignal>
#include <fstream>
#include <future>

#include "cqpoll/scope.h"
#include "cqpoll/worker.h"
#include "tests/runtime/counting_source.h"
#include "tests/support/lull.h"
#include "tests/support/on_mock.h"

namespace {
const pid_t first_process = ::getpid();
}

// A child has lost the threads whose stacks pointed to their allocations.
extern "C" int __lsan_is_turned_off() { return ::getpid() != first_process ? 1 : 0; }

namespace cqpoll::test {
namespace {

// ThreadSanitizer would take a thread on the stack of one of the parent's for that one.
void use_new_thread_stacks() {
  pthread_attr_t attributes;
  std::size_t size = 0;
  ::pthread_getattr_default_np(&attributes);
  ::pthread_attr_getstacksize(&attributes, &size);
  ::pthread_attr_setstacksize(&attributes, 2 * size + 4096);
  ::pthread_setattr_default_np(&attributes);
  ::pthread_attr_destroy(&attributes);
}

struct Fork : OnMockInEveryMode {
  // The child ends through exit(), with its handlers and static destructors.
  static void in_child(std::initializer_list<const Host*> hosts, const std::function<void()>& body) {
    std::optional<Lull> lull(hosts);
    std::fflush(nullptr);
    const pid_t child = ::fork();
    if (child == 0) {
      use_new_thread_stacks();
      body();
      std::exit(HasFailure() ? 1 : 0);
    }
    lull.reset();
    int status = -1;
    EXPECT_EQ(::waitpid(child, &status, 0), child);
    EXPECT_EQ(status, 0);
  }
};
IN_EVERY_WAITING_MODE(Fork);

TEST_P(Fork, ChildCanLogThoughAnotherThreadWasLogging) {
  struct SlowSink : google::LogSink {
    void send(google::LogSeverity, const char*, const char*, int, const google::LogMessageTime&, const char*,
              std::size_t) override {
      if (was_entered.exchange(true)) return;
      forked.get_future().wait_for(std::chrono::milliseconds(200));  // in vain, as the fork waits for this line
    }
    std::atomic<bool> was_entered{false};
    std::promise<void> forked;
  } sink;
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "the logging thread could be inside the sanitizer's allocator at the fork";
#endif
  const auto warn = [] { const PollerGroup crowded({.pollers = 2, .cpus = {::sched_getcpu()}}); };
  google::AddLogSink(&sink);
  std::jthread logger([&] { comes_true([&] { return warn(), sink.was_entered.load(); }); });
  ASSERT_TRUE(comes_true([&] { return sink.was_entered.load(); }));
  in_child({}, [&] {
    ::alarm(10);
    warn();
  });
  sink.forked.set_value();
  logger.join();
  google::RemoveLogSink(&sink);
}

TEST_P(Fork, InheritedHandlesFailAtOnceAndTheParentGoesOn) {
  std::optional<Traffic> traffic(GetParam());
  const PollerHandle poller = traffic->connection.poller();
  Registration registration = poller.add(std::make_shared<CountingSource>());
  int deletions = 0;
  std::optional<ResourceScope> scope(std::in_place);
  scope->adopt(0, [&](int) { ++deletions; });
  // The search may have tried another pair first.
  ASSERT_TRUE(comes_true([&] { return fabric.live().qps == (is_on_device() ? 2U : 0U); }));
  const std::uint64_t destroyed = fabric.calls("destroy_qp");
  for (int round = 0; round < 5; ++round) {
    in_child({&traffic->server, &traffic->client}, [&] {
      Runtime& runtime = traffic->client.runtime;
      EXPECT_EQ(traffic->connection.send("from the child"), Errc::forked);
      EXPECT_EQ(traffic->connection.send_on(1, Message("from the child")), Errc::forked);
      EXPECT_FALSE(traffic->connection.is_open() || traffic->listener.is_open());
      EXPECT_EQ(poller.post([] {}), Errc::forked);
      EXPECT_EQ(runtime.stop(), Errc::forked);
      EXPECT_TRUE(says(error_of([&] { runtime.start(); }), Errc::forked, "make a new runtime"));
      EXPECT_EQ(error_of([&] { return poller.add(std::make_shared<CountingSource>()); }).code(), Errc::forked);
      EXPECT_EQ(error_of([&] { return Transport(runtime); }).code(), Errc::forked);
      EXPECT_EQ(error_of([&] { return traffic->server.echo(); }).code(), Errc::forked);
      EXPECT_EQ(error_of([&] { return traffic->client.transport.connect("127.0.0.1:1", {}); }).code(), Errc::forked);
      traffic->connection.abort();
      registration = {};
      scope.reset();
      traffic->connection = {};
      traffic->listener = {};
      runtime.~Runtime();  // not the whole of `traffic`, whose own mutexes may have been copied locked
      EXPECT_EQ(deletions, 0);
    });
    traffic->expect_progress();
  }
  EXPECT_EQ(fabric.calls("destroy_qp"), destroyed);
}

TEST_P(Fork, ChildLeavesAloneTheSourceOfAPollerThatHadAlreadyGone) {
  const auto source = std::make_shared<CountingSource>();
  Registration registration = PollerGroup(group_options(GetParam())).pollers()[0].add(source);
  in_child({}, [&] {
    registration = {};
    EXPECT_EQ(source.use_count(), 2);
  });
}

TEST_P(Fork, FreshRuntimeInTheChildTalksToTheParent) {
  Traffic traffic(GetParam());
  in_child({&traffic.server, &traffic.client}, [&] {
    Observer observer;
    const Host host(GetParam());
    const Connection connection = host.transport.connect(traffic.listener.address(), observer.handlers());
    connection.send(traffic.large);
    EXPECT_TRUE(observer.next_text() == traffic.large);
  });
  traffic.expect_progress();
}

TEST_P(Fork, ChildIsToldWhyItCannotUseUrma) {
  const AsGiven on_urma{{.backend = Backend::urma}};
  const Host parent(on_urma);
  const std::uint64_t opened = fabric.calls("urma_create_context");
  in_child({&parent}, [&] { EXPECT_TRUE(says(error_of([&] { Host{on_urma}; }), Errc::no_device, "fork before")); });
  EXPECT_EQ(fabric.calls("urma_create_context"), opened);
}

// In a child of its own, as fork safety cannot be turned off again.
TEST_P(Fork, WithForkSafetyTheHeapStaysWholeAndThePoolWorks) {
  in_child({}, [&] {
    ibv_fork_init();
    Observer observer;
    const Host host(GetParam());
    const Listener listener = host.echo();
    const Connection connection = host.transport.connect(listener.address(), observer.handlers());
    std::vector<std::pair<std::unique_ptr<std::string>, Message>> interleaved;
    for (std::uint32_t i = 0; i < 50; ++i) {
      auto text = std::make_unique<std::string>(random_text(1000 * i, i));
      connection.send(*text);
      interleaved.emplace_back(std::move(text), observer.messages.take());
    }
    in_child({&host}, [&] {
      for (std::uint32_t i = 0; i < 50; ++i) EXPECT_TRUE(*interleaved[i].first == random_text(1000 * i, i));
      interleaved.clear();
      Peers fresh(GetParam());
      fresh.client.send(random_text(100'000, 5));
      EXPECT_TRUE(fresh.at_server.next_text() == random_text(100'000, 5));
    });
  });
}

TEST_P(Fork, LivingChildDoesNotHideItsParentsDeath) {
  Observer observer;
  const Host host(GetParam(), {.peer_timeout = std::chrono::hours(1)});  // so that only the socket can tell
  const Listener listener = host.listen(observer);
  std::array<int, 2> until_the_end{};
  ASSERT_EQ(::pipe(until_the_end.data()), 0);
  std::optional<Lull> lull(std::in_place, std::initializer_list<const Host*>{&host});
  const Worker parent = Worker::start([&] {
    use_new_thread_stacks();
    ::close(until_the_end[1]);
    const Host own(GetParam());
    Observer own_observer;
    const Connection connection = own.transport.connect(listener.address(), own_observer.handlers());
    own_observer.messages.take();
    if (char byte = 0; ::fork() == 0) return static_cast<int>(::read(until_the_end[0], &byte, 1));
    return ::raise(SIGKILL);
  });
  lull.reset();
  observer.opened.take().send("accepted, so die now");
  EXPECT_TRUE(says(observer.closed.take(), Errc::peer_lost, "without closing"));
  EXPECT_EQ(parent.wait().signal, SIGKILL);
  for (const int end : until_the_end) ::close(end);
}

}  // namespace
}  // namespace cqpoll::test
