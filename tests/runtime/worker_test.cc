#include "cqpoll/worker.h"

#include <poll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "tests/support/waiting.h"

namespace cqpoll::test {
namespace {

int sleep_for_ever() {
  for (;;) ::pause();
}

// Past any sanitizer's handler, and with no core file.
void die_plainly_of(int signal) {
  const rlimit none{0, 0};
  ::setrlimit(RLIMIT_CORE, &none);
  std::signal(signal, SIG_DFL);
}

testing::AssertionResult tells(const WorkerEnd& end, bool failed, const std::string& words) {
  const auto has = [&](const std::string& part) { return end.description.find(part) != std::string::npos; };
  return testing::AssertionResult(end.failed == failed && has(words) && has(std::to_string(end.pid)))
         << end.description;
}

class Pipe {
 public:
  Pipe() { EXPECT_EQ(::pipe(ends_.data()), 0); }
  ~Pipe() {
    for (const int end : ends_) ::close(end);
  }
  void put(int value) const { EXPECT_GT(::write(ends_[1], &value, sizeof(value)), 0); }
  int take() const {
    int value = 0;
    EXPECT_GT(::read(ends_[0], &value, sizeof(value)), 0);
    return value;
  }

 private:
  std::array<int, 2> ends_{};
};

TEST(Workers, ExitCodeIsTold) {
  EXPECT_TRUE(tells(Worker::start([] { return 0; }).wait(), false, "exited with code 0"));
  const Worker worker = Worker::start([] { return 3; });
  EXPECT_TRUE(tells(worker.wait(), true, "exited with code 3"));
  EXPECT_EQ(worker.wait().exit_code, 3);
  EXPECT_EQ(worker.wait().pid, worker.pid());
  EXPECT_EQ(Worker::start([]() -> int { throw std::runtime_error("thrown"); }).wait().exit_code, 1);
}

TEST(Workers, SignalIsToldInWords) {
  for (const auto& [signal, words] :
       {std::pair{SIGSEGV, "Segmentation fault"}, {SIGKILL, "Killed"}, {SIGTERM, "Terminated"}}) {
    const WorkerEnd end = Worker::start([number = signal] {
                            die_plainly_of(number);
                            return ::raise(number);
                          }).wait();
    EXPECT_TRUE(tells(end, true, words));
    EXPECT_EQ(end.signal, signal);
  }
}

TEST(Workers, BusErrorComesWithTheHintAboutSharedMemory) {
  const Worker worker = Worker::start([] {
    die_plainly_of(SIGBUS);
    return +*static_cast<volatile char*>(::mmap(nullptr, 4096, PROT_READ, MAP_SHARED, ::memfd_create("empty", 0), 0));
  });
  EXPECT_TRUE(tells(worker.wait(), true, "(Bus error); this often means that shared memory is exhausted"));
}

TEST(Workers, TerminationThatWasAskedForIsQuietEvenIfTheHostIgnoresIt) {
  const sighandler_t before = std::signal(SIGTERM, SIG_IGN);
  const Worker worker = Worker::start(sleep_for_ever);
  std::signal(SIGTERM, before);
  ::kill(worker.pid(), SIGSTOP);
  EXPECT_FALSE(worker.wait_for({}));
  worker.terminate();
  worker.terminate();
  EXPECT_TRUE(tells(worker.wait(), false, "as it was asked"));
}

TEST(Workers, DestructorKillsAndReapsOneThatWillNotEnd) {
  const Pipe ready;
  const auto stubborn = [&] {
    std::signal(SIGTERM, SIG_IGN);
    ready.put(1);
    return sleep_for_ever();
  };
  std::optional worker(Worker::start(stubborn, {.grace = std::chrono::milliseconds(10)}));
  const pid_t pid = worker->pid();
  ready.take();
  worker.reset();
  EXPECT_EQ(::waitpid(pid, nullptr, WNOHANG), -1);
}

TEST(Workers, HandlerHearsOfTheEndOnceAndItsPollerSleepsAgain) {
  Poller poller;
  Worker worker = Worker::start(sleep_for_ever);
  Mailbox<WorkerEnd> ends;
  worker.on_end(poller.handle(), [&](const WorkerEnd& end) { ends.put(end); });
  poller.poll_once();
  ASSERT_TRUE(poller.prepare_to_sleep());
  ::kill(worker.pid(), SIGKILL);
  for (pollfd wait{poller.descriptor(), POLLIN, 0}; ends.empty(); poller.poll_once())
    ASSERT_EQ(::poll(&wait, 1, 30'000), 1);
  EXPECT_TRUE(tells(ends.take(), true, "Killed"));
  ASSERT_TRUE(poller.prepare_to_sleep());
  pollfd wait{poller.descriptor(), POLLIN, 0};
  EXPECT_EQ(::poll(&wait, 1, 0), 0);
  EXPECT_TRUE(ends.empty());
}

TEST(Workers, HandlerMayDestroyTheWorkerAtOnce) {
  auto worker = std::make_unique<Worker>(Worker::start([] { return 0; }));
  const PollerGroup group(group_options(Waiting::event));
  worker->wait();
  Signal destroyed;
  worker->on_end(group.pollers()[0], [&](const WorkerEnd&) {
    worker.reset();
    destroyed.raise();
  });
  destroyed.wait();
}

TEST(Workers, StartDoesNotWaitForAThreadThatHoldsAStream) {
  Signal held;
  Signal started;
  std::thread reader([&] {
    ::flockfile(stdin);
    held.raise();
    started.wait();
    ::funlockfile(stdin);
  });
  held.wait();
  EXPECT_EQ(Worker::start([] { return 0; }).wait().exit_code, 0);
  started.raise();
  reader.join();
}

TEST(Workers, HostKeepsItsHandlerAndItsOtherChildren) {
  static const Pipe heard;
  const sighandler_t before = std::signal(SIGCHLD, [](int) { heard.put(1); });
  const pid_t own = ::fork();
  if (own == 0) ::_exit(5);
  EXPECT_TRUE(tells(Worker::watch(own).wait(), true, "exited with code 5"));
  heard.take();
  Worker::start([] { return 0; }).wait();
  heard.take();
  int status = 0;
  EXPECT_EQ(::waitpid(own, &status, 0), own);
  EXPECT_EQ(WEXITSTATUS(status), 5);
  std::signal(SIGCHLD, before);
  EXPECT_EQ(error_of([&] { return Worker::watch(own); }).code(), std::errc::no_such_process);
}

TEST(Workers, EndIsNoticedEvenIfTheHostTookTheStatus) {
  const Worker worker = Worker::start([] { return 0; });
  ASSERT_EQ(::waitpid(worker.pid(), nullptr, 0), worker.pid());
  EXPECT_TRUE(tells(worker.wait(), true, "a handler here that reaps every child"));
}

TEST(Workers, EndWithTheirParentButNotWithTheThreadThatStartedThem) {
  for (const bool from_a_thread : {false, true}) {
    const Pipe to_test;
    const Pipe to_grandchild;
    const auto grandchild = [&] {
      to_test.put(to_grandchild.take());
      return sleep_for_ever();
    };
    const Worker parent = Worker::start([&] {
      std::optional<Worker> worker;
      const auto start = [&] { worker = Worker::start(grandchild); };
      from_a_thread ? std::thread(start).join() : start();
      to_grandchild.put(worker->pid());
      return sleep_for_ever();
    });
    const Worker watched = Worker::watch(to_test.take());
    EXPECT_FALSE(watched.wait_for({}));
    ::kill(parent.pid(), SIGKILL);
    EXPECT_TRUE(watched.wait_for(kPatience));
    parent.wait();
  }
}

TEST(Workers, SiblingLeavesAnInheritedOneAlone) {
  std::optional first(Worker::start(sleep_for_ever));
  const Worker second = Worker::start([&] {
    const bool refused = error_of([&] { first->terminate(); }).code() == Errc::forked;
    first.reset();
    return refused ? 0 : 1;
  });
  EXPECT_EQ(second.wait().exit_code, 0);
  EXPECT_FALSE(first->wait_for({}));
}

}  // namespace
}  // namespace cqpoll::test
