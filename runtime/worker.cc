#include "cqpoll/worker.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <thread>

#include "runtime/log.h"
#include "runtime/poller_core.h"
#include "runtime/process.h"
#include "runtime/resource.h"
#include "runtime/system.h"

namespace cqpoll {
namespace {

using detail::system_failure;
using detail::UniqueFd;
using std::chrono::milliseconds;

// Without pidfds (before Linux 5.4, or under an old seccomp profile) a process can only be looked at now and then.
constexpr milliseconds kLookInterval{50};

UniqueFd open_pidfd(pid_t pid) { return UniqueFd(static_cast<int>(::syscall(SYS_pidfd_open, pid, 0))); }

// With no descriptor this just sleeps, for no longer than between two looks.
bool becomes_readable(const UniqueFd& fd, milliseconds timeout) {
  pollfd wait{fd.get(), POLLIN, 0};
  return ::poll(&wait, 1, static_cast<int>(std::min(timeout, fd ? milliseconds(1 << 30) : kLookInterval).count())) > 0;
}

bool is_zombie_or_gone(pid_t pid) {
  std::string line;
  std::getline(std::ifstream("/proc/" + std::to_string(pid) + "/stat"), line);
  return line.empty() ? ::kill(pid, 0) != 0 && errno == ESRCH : line.compare(line.rfind(')'), 3, ") Z") == 0;
}

std::string describe_signal(int signal) {
  const char* name = ::sigdescr_np(signal);
  const char* hint = signal == SIGBUS
                         ? "; this often means that shared memory is exhausted, so check the size of /dev/shm"
                     : signal == SIGKILL ? "; if nobody sent that, the kernel may have run out of memory"
                                         : "";
  return "was ended by signal " + std::to_string(signal) + (name != nullptr ? std::string(" (") + name + ")" : "") +
         hint;
}

// The kernel's own notice comes when the forking thread ends, so it serves only if that is the main one.
void end_with(pid_t parent, bool forked_by_main_thread) {
  if (forked_by_main_thread) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (::getppid() != parent) ::raise(SIGKILL);
    return;
  }
  std::thread([parent] {
    for (const UniqueFd pidfd = open_pidfd(parent);
         ::getppid() == parent && !becomes_readable(pidfd, milliseconds::max());) {
    }
    ::raise(SIGKILL);
  }).detach();
}

// Not every stream: that would wait for a thread that is reading one.
void flush_output() {
  std::fflush(stdout);
  std::fflush(stderr);
}

int run_body(const std::function<int()>& body) noexcept {
  try {
    return body();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "cqpoll: worker %d failed: %s\n", ::getpid(), detail::quoted(error.what()).c_str());
    return 1;
  }
}

}  // namespace

class Worker::State {
 public:
  // `grace` is given for a child of our own.
  State(pid_t process, std::optional<milliseconds> grace) : pid(process), grace_(grace), pidfd_(open_pidfd(process)) {}

  void terminate() {
    asked_.store(true);
    send(SIGTERM);
    send(SIGCONT);
  }

  std::optional<WorkerEnd> wait_for(milliseconds timeout) {
    using Clock = std::chrono::steady_clock;
    const auto deadline = Clock::now() + std::clamp<milliseconds>(timeout, {}, std::chrono::hours(1 << 20));
    for (;;) {
      const auto left = std::chrono::ceil<milliseconds>(deadline - Clock::now());
      if (std::optional<WorkerEnd> end = look(); end || left.count() <= 0) return end;
      becomes_readable(pidfd_, left);
    }
  }

  void finish() {
    if (!grace_) return;
    const bool was_told = told_.load();
    terminate();
    std::optional<WorkerEnd> end = wait_for(*grace_);
    if (!end) {
      detail::log_warning("worker " + std::to_string(pid) + " has not ended on SIGTERM, and is being killed");
      send(SIGKILL);
      wait_for(std::max<milliseconds>(*grace_, std::chrono::seconds(5)));  // one that is stuck in the kernel is left
    } else if (end->failed && !was_told) {
      detail::log_warning(end->description);
    }
  }

  static void let_go(const std::shared_ptr<State>& state) noexcept {
    if (state->generation.is_inherited()) return detail::leak(state);
    state->replace_notice([] { return Registration(); });
    if (detail::PollerCore::current == nullptr || !state->grace_ || state->told_.load()) return state->finish();
    try {
      std::thread([state] { state->finish(); }).detach();
    } catch (const std::system_error&) {
      state->finish();
    }
  }

  class Notice;

  // Under a lock, as the new handler may destroy the Worker before `add` has returned.
  void replace_notice(const std::function<Registration()>& add) {
    Registration earlier;
    const std::lock_guard lock(notice_mutex_);
    earlier = std::exchange(notice_, add());
  }

  const pid_t pid;
  const detail::ForkGeneration generation;

 private:
  // A number without a pidfd is safe only until the process is reaped.
  void send(int signal) {
    const std::lock_guard lock(mutex_);
    if (!end_) pidfd_ ? ::syscall(SYS_pidfd_send_signal, pidfd_.get(), signal, nullptr, 0) : ::kill(pid, signal);
  }

  std::optional<WorkerEnd> look() {
    const std::lock_guard lock(mutex_);
    if (end_ || (pidfd_ && !becomes_readable(pidfd_, {}))) return end_;
    siginfo_t status{};
    const int options = WEXITED | WNOHANG | (grace_ ? 0 : WNOWAIT);
    int result = pidfd_ ? ::waitid(P_PIDFD, static_cast<id_t>(pidfd_.get()), &status, options) : -1;
    if (result != 0 && (!pidfd_ || errno == EINVAL)) result = ::waitid(P_PID, static_cast<id_t>(pid), &status, options);
    if (result == 0 ? status.si_pid == 0 : !pidfd_ && !is_zombie_or_gone(pid)) return std::nullopt;

    WorkerEnd& end = end_.emplace(WorkerEnd{.pid = pid, .description = "worker " + std::to_string(pid) + " "});
    if (result != 0) {
      end.failed = !asked_.load();
      end.description += "has ended; its status went to its parent, or to a handler here that reaps every child";
    } else if (status.si_code == CLD_EXITED) {
      end.exit_code = status.si_status;
      end.failed = status.si_status != 0;
      end.description += "exited with code " + std::to_string(status.si_status);
    } else {
      end.signal = status.si_status;
      end.failed = status.si_status != SIGTERM || !asked_.load();
      end.description += end.failed ? describe_signal(status.si_status) : "ended as it was asked to";
    }
    told_.store(true);
    return end_;
  }

  const std::optional<milliseconds> grace_;
  const UniqueFd pidfd_;
  std::atomic<bool> asked_{false};
  std::atomic<bool> told_{false};
  std::mutex mutex_;
  std::optional<WorkerEnd> end_;
  std::mutex notice_mutex_;
  Registration notice_;
};

// The pidfd stays readable for ever, so the poller waits on an epoll that is emptied at the end.
class Worker::State::Notice final : public Source {
 public:
  Notice(std::shared_ptr<State> worker, std::function<void(const WorkerEnd&)> handler)
      : worker_(std::move(worker)),
        handler_(std::move(handler)),
        epoll_(::epoll_create1(EPOLL_CLOEXEC), "epoll_create") {
    if (!worker_->pidfd_) {
      ticks_ = UniqueFd(::timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK), "timerfd_create");
      const timespec interval{0, std::chrono::nanoseconds(kLookInterval).count()};
      const itimerspec setting{interval, interval};
      ::timerfd_settime(ticks_.get(), 0, &setting, nullptr);
    }
    epoll_event event{EPOLLIN, {}};
    if (::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, watched(), &event) != 0)
      throw system_failure("cannot watch the worker");
  }

  std::size_t drain(std::size_t /*budget*/) noexcept override {
    if (std::uint64_t count = 0; !handler_ || (ticks_ && ::read(ticks_.get(), &count, sizeof(count)) < 0)) return 0;
    const std::optional<WorkerEnd> end = worker_->look();
    if (!end) return 0;
    ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, watched(), nullptr);
    std::exchange(handler_, nullptr)(*end);
    return 1;
  }
  int descriptor() const noexcept override { return epoll_.get(); }

 private:
  int watched() const { return ticks_ ? ticks_.get() : worker_->pidfd_.get(); }

  const std::shared_ptr<State> worker_;
  std::function<void(const WorkerEnd&)> handler_;
  const UniqueFd epoll_;
  UniqueFd ticks_;
};

Worker Worker::start(const std::function<int()>& body, const WorkerOptions& options) {
  if (!body) throw Error(Errc::invalid_option, "a worker needs a function to run");
  const pid_t parent = ::getpid();
  const bool on_main_thread = ::gettid() == parent;
  flush_output();  // or the child would write the same buffered text again

  // Blocked across the fork, so that an early terminate() never reaches the host's handler.
  sigset_t all;
  sigset_t mask;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &mask);
  const pid_t pid = ::fork();
  const int error = errno;
  if (pid == 0) {
    if (options.end_with_parent) end_with(parent, on_main_thread);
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
  if (pid <= 0 || (::kill(pid, 0) != 0 && errno == ESRCH))
    throw system_failure("cannot watch process " + std::to_string(pid), ESRCH);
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
  if (state_) State::let_go(state_);
}

Worker::State& Worker::state() const {
  if (!state_) throw Error(Errc::closed, "the worker has been moved from");
  if (state_->generation.is_inherited()) throw Error(Errc::forked, "the worker belongs to the parent of this process");
  return *state_;
}

pid_t Worker::pid() const noexcept { return state_ ? state_->pid : 0; }
void Worker::terminate() const { state().terminate(); }
WorkerEnd Worker::wait() const { return state().wait_for(milliseconds::max()).value(); }
std::optional<WorkerEnd> Worker::wait_for(milliseconds timeout) const { return state().wait_for(timeout); }

void Worker::on_end(const PollerHandle& poller, std::function<void(const WorkerEnd&)> handler) {
  state();
  const std::shared_ptr<State> shared = state_;
  const detail::OutsideAnyScope part_of_the_worker;
  shared->replace_notice([&] { return poller.add(std::make_shared<State::Notice>(shared, std::move(handler))); });
}

}  // namespace cqpoll
