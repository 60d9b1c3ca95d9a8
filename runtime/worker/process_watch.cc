#include "runtime/worker/process_watch.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <fstream>
#include <string>
#include <utility>

namespace cqpoll::detail {
namespace {

using std::chrono::milliseconds;

// How often a process is polled if there is no pidfd for it.
constexpr milliseconds kPollInterval{50};

// P_PIDFD, which glibc names only from 2.36.
constexpr auto kWaitForPidfd = static_cast<idtype_t>(3);

UniqueFd open_pidfd(pid_t pid) {
  reserve_standard_descriptors();
  return UniqueFd(static_cast<int>(::syscall(SYS_pidfd_open, pid, 0)));
}

// If `fd` is empty this only sleeps, for at most kPollInterval.
bool wait_until_readable(const UniqueFd& fd, milliseconds timeout) {
  const milliseconds longest = fd ? milliseconds(1 << 30) : kPollInterval;
  pollfd wait{fd.get(), POLLIN, 0};
  return ::poll(&wait, 1, static_cast<int>(std::min(timeout, longest).count())) > 0;
}

bool is_zombie_or_gone(pid_t pid) {
  std::string line;
  std::getline(std::ifstream("/proc/" + std::to_string(pid) + "/stat"), line);
  if (line.empty()) return ::kill(pid, 0) != 0 && errno == ESRCH;
  return line.compare(line.rfind(')'), 3, ") Z") == 0;
}

std::string describe_signal(int signal) {
  std::string text = "was ended by signal " + std::to_string(signal);
  if (const char* name = ::sigdescr_np(signal)) text.append(" (").append(name).append(")");
  if (signal == SIGBUS) text += "; this often means that shared memory is exhausted, so check the size of /dev/shm";
  if (signal == SIGKILL) text += "; if nobody sent that, the kernel may have run out of memory";
  return text;
}

// A pidfd stays readable for ever once its process has ended. So the poller waits on an epoll instance, from which the
// pidfd is then removed. Without a pidfd, a periodic timer takes its place.
class ProcessEndSource final : public Source {
 public:
  ProcessEndSource(std::shared_ptr<ProcessWatch> process, std::function<void(const WorkerEnd&)> handler)
      : process_(std::move(process)), handler_(std::move(handler)), epoll_(make_epoll()) {
    if (!process_->pidfd()) {
      timer_ = UniqueFd(::timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK), "timerfd_create");
      const timespec interval{0, std::chrono::nanoseconds(kPollInterval).count()};
      const itimerspec setting{interval, interval};
      ::timerfd_settime(timer_.get(), 0, &setting, nullptr);
    }
    epoll_event event{EPOLLIN, {}};
    if (::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, watched_fd(), &event) != 0) {
      throw system_failure("cannot watch the worker");
    }
  }

  std::size_t drain(std::size_t /*budget*/) noexcept override {
    if (!handler_) return 0;
    std::uint64_t expirations = 0;
    if (timer_ && ::read(timer_.get(), &expirations, sizeof(expirations)) < 0) return 0;
    const std::optional<WorkerEnd> end = process_->poll_end();
    if (!end) return 0;
    ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, watched_fd(), nullptr);
    const std::function<void(const WorkerEnd&)> handler = std::exchange(handler_, nullptr);
    handler(*end);
    return 1;
  }
  int descriptor() const noexcept override { return epoll_.get(); }

 private:
  int watched_fd() const { return timer_ ? timer_.get() : process_->pidfd().get(); }

  const std::shared_ptr<ProcessWatch> process_;
  std::function<void(const WorkerEnd&)> handler_;
  const UniqueFd epoll_;
  UniqueFd timer_;
};

}  // namespace

ProcessWatch::ProcessWatch(pid_t pid, bool is_own_child)
    : pid_(pid), is_own_child_(is_own_child), pidfd_(open_pidfd(pid)) {}

void ProcessWatch::terminate() {
  terminate_requested_.store(true);
  send_signal(SIGTERM);
  send_signal(SIGCONT);
}

void ProcessWatch::send_signal(int signal) {
  const std::lock_guard lock(mutex_);
  if (end_) return;  // once the process is reaped, its pid may belong to another process
  if (pidfd_) {
    ::syscall(SYS_pidfd_send_signal, pidfd_.get(), signal, nullptr, 0);
  } else {
    ::kill(pid_, signal);
  }
}

std::optional<WorkerEnd> ProcessWatch::poll_end() {
  const std::lock_guard lock(mutex_);
  if (end_) return end_;
  if (pidfd_ && !wait_until_readable(pidfd_, {})) return std::nullopt;

  siginfo_t status{};
  const int options = WEXITED | WNOHANG | (is_own_child_ ? 0 : WNOWAIT);
  bool has_status = pidfd_ && ::waitid(kWaitForPidfd, static_cast<id_t>(pidfd_.get()), &status, options) == 0;
  if (!has_status && (!pidfd_ || errno == EINVAL)) {  // Linux 5.3 has pidfds, but not P_PIDFD
    has_status = ::waitid(P_PID, static_cast<id_t>(pid_), &status, options) == 0;
  }
  const bool is_running = has_status ? status.si_pid == 0 : !pidfd_ && !is_zombie_or_gone(pid_);
  if (is_running) return std::nullopt;

  WorkerEnd& end = end_.emplace(WorkerEnd{.pid = pid_, .description = "worker " + std::to_string(pid_) + " "});
  if (!has_status) {
    end.failed = !terminate_requested_.load();
    end.description += "has ended; its status went to its parent, or to a handler here that reaps every child";
  } else if (status.si_code == CLD_EXITED) {
    end.exit_code = status.si_status;
    end.failed = status.si_status != 0;
    end.description += "exited with code " + std::to_string(status.si_status);
  } else {
    end.signal = status.si_status;
    end.failed = status.si_status != SIGTERM || !terminate_requested_.load();
    end.description += end.failed ? describe_signal(status.si_status) : "ended as it was asked to";
  }
  end_was_reported_.store(true);
  return end_;
}

std::optional<WorkerEnd> ProcessWatch::wait_for(milliseconds timeout) {
  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + std::clamp<milliseconds>(timeout, {}, std::chrono::hours(1 << 20));
  for (;;) {
    const auto left = std::chrono::ceil<milliseconds>(deadline - Clock::now());
    std::optional<WorkerEnd> end = poll_end();
    if (end || left.count() <= 0) return end;
    wait_until_readable(pidfd_, left);
  }
}

std::shared_ptr<Source> make_process_end_source(std::shared_ptr<ProcessWatch> process,
                                                std::function<void(const WorkerEnd&)> handler) {
  return std::make_shared<ProcessEndSource>(std::move(process), std::move(handler));
}

void wait_for_end_of_parent(pid_t parent) {
  const UniqueFd pidfd = open_pidfd(parent);
  while (::getppid() == parent) {
    if (wait_until_readable(pidfd, milliseconds::max())) return;
  }
}

}  // namespace cqpoll::detail
