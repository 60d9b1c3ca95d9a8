#include "cqpoll/worker.h"

#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <mutex>
#include <thread>
#include <utility>

#include "runtime/log.h"
#include "runtime/poller_core.h"
#include "runtime/process.h"
#include "runtime/resource.h"
#include "runtime/system.h"
#include "runtime/worker/process_watch.h"

namespace cqpoll {
namespace {

using detail::system_failure;
using std::chrono::milliseconds;

// Called in the child. The kernel sends PR_SET_PDEATHSIG's signal when the forking thread ends, which means the end of
// the parent only if that thread is the main thread. Otherwise a thread in the child watches the parent.
void die_with_parent(pid_t parent, bool forked_by_main_thread) {
  if (forked_by_main_thread) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (::getppid() != parent) ::raise(SIGKILL);
    return;
  }
  std::thread([parent] {
    detail::wait_for_end_of_parent(parent);
    ::raise(SIGKILL);
  }).detach();
}

// fflush(nullptr) would wait for any thread that is blocked reading a stream.
void flush_output() {
  std::fflush(stdout);
  std::fflush(stderr);
}

int run_body(const std::function<int()>& body) noexcept {
  try {
    return body();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "cqpoll: worker %d failed: %s\n", ::getpid(), detail::in_quotes(error.what()).c_str());
    return 1;
  }
}

}  // namespace

// Shared by the Worker, its on_end() source, and the thread that may be left to end the process.
class Worker::State {
 public:
  // `grace` is set only for a process that Worker::start() forked.
  State(pid_t pid, std::optional<milliseconds> grace) : process(pid, grace.has_value()), grace_(grace) {}

  // The work of the Worker's destructor.
  static void release(const std::shared_ptr<State>& state) noexcept {
    if (state->generation.is_inherited()) {
      detail::leak(state);
      return;
    }
    state->replace_end_source([] { return Registration(); });
    const bool would_block_poller =
        detail::PollerCore::current != nullptr && state->grace_ && !state->process.end_was_reported();
    if (!would_block_poller) {
      state->terminate_and_reap();
      return;
    }
    try {
      std::thread([state] { state->terminate_and_reap(); }).detach();
    } catch (const std::system_error&) {
      state->terminate_and_reap();
    }
  }

  // `add` runs under the lock, because the new handler may destroy the Worker before `add` has returned. The previous
  // source is removed after the lock is released.
  void replace_end_source(const std::function<Registration()>& add) {
    Registration previous;
    const std::lock_guard lock(end_source_mutex_);
    previous = std::exchange(end_source_, add());
  }

  detail::ProcessWatch process;
  const ForkGeneration generation;

 private:
  void terminate_and_reap() {
    if (!grace_) return;
    const bool was_reported = process.end_was_reported();
    process.terminate();
    const std::optional<WorkerEnd> end = process.wait_for(*grace_);
    if (!end) {
      detail::log_warning("worker " + std::to_string(process.pid()) + " has not ended on SIGTERM, and is being killed");
      process.send_signal(SIGKILL);
      // The wait is bounded, because a process that is stuck in the kernel does not end even on SIGKILL.
      process.wait_for(std::max<milliseconds>(*grace_, std::chrono::seconds(5)));
    } else if (end->failed && !was_reported) {
      detail::log_warning(end->description);
    }
  }

  const std::optional<milliseconds> grace_;
  std::mutex end_source_mutex_;
  Registration end_source_;
};

Worker Worker::start(const std::function<int()>& body, const WorkerOptions& options) {
  if (!body) throw Error(Errc::invalid_option, "a worker needs a function to run");
  const pid_t parent = ::getpid();
  const bool on_main_thread = ::gettid() == parent;
  flush_output();  // or the child would write the same buffered text again

  // Signals are blocked across the fork, so that an early terminate() never runs the host's handler in the child.
  sigset_t all;
  sigset_t mask;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &mask);
  const pid_t pid = ::fork();
  const int error = errno;
  if (pid == 0) {
    if (options.end_with_parent) die_with_parent(parent, on_main_thread);
    std::signal(SIGTERM, SIG_DFL);
    ::sigemptyset(&mask);
  }
  ::pthread_sigmask(SIG_SETMASK, &mask, nullptr);
  if (pid < 0) throw system_failure("cannot start a worker process", error);
  if (pid != 0) return Worker(std::make_shared<State>(pid, options.grace));

  const int status = run_body(body);
  flush_output();
  ::_exit(status);
}

Worker Worker::watch(pid_t pid) {
  if (pid <= 0 || (::kill(pid, 0) != 0 && errno == ESRCH)) {
    throw system_failure("cannot watch process " + std::to_string(pid), ESRCH);
  }
  return Worker(std::make_shared<State>(pid, std::nullopt));
}

Worker::Worker(std::shared_ptr<State> state) : state_(std::move(state)) {}
Worker::Worker(Worker&& other) noexcept = default;

Worker& Worker::operator=(Worker&& other) noexcept {
  Worker replaced(std::move(other));
  std::swap(state_, replaced.state_);
  return *this;
}

Worker::~Worker() {
  if (state_) State::release(state_);
}

Worker::State& Worker::state() const {
  if (!state_) throw Error(Errc::closed, "the worker has been moved from");
  if (state_->generation.is_inherited()) throw Error(Errc::forked, "the worker belongs to the parent of this process");
  return *state_;
}

pid_t Worker::pid() const noexcept { return state_ ? state_->process.pid() : 0; }
void Worker::terminate() const { state().process.terminate(); }
WorkerEnd Worker::wait() const { return state().process.wait_for(milliseconds::max()).value(); }
std::optional<WorkerEnd> Worker::wait_for(milliseconds timeout) const { return state().process.wait_for(timeout); }

void Worker::on_end(const PollerHandle& poller, std::function<void(const WorkerEnd&)> handler) {
  state();  // throws if the Worker cannot be used
  const std::shared_ptr<State> shared = state_;
  // The source shares the ownership of the whole state.
  const std::shared_ptr<detail::ProcessWatch> process(shared, &shared->process);
  // The registration is part of the worker, so it must not join the caller's scope.
  const detail::OutsideAnyScope outside_any_scope;
  shared->replace_end_source([&] { return poller.add(detail::make_process_end_source(process, std::move(handler))); });
}

}  // namespace cqpoll
