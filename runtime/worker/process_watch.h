#pragma once

#include <sys/types.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include "cqpoll/poller.h"
#include "cqpoll/worker.h"
#include "runtime/system.h"

namespace cqpoll::detail {

// Signals another process, and finds out how that process ended. Any thread may call it.
class ProcessWatch {
 public:
  // Only a process that `is_own_child` is reaped.
  ProcessWatch(pid_t pid, bool is_own_child);

  pid_t pid() const noexcept { return pid_; }
  // Empty before Linux 5.4, and under an old seccomp profile. The process then has to be polled.
  const UniqueFd& pidfd() const noexcept { return pidfd_; }

  // Sends SIGTERM, and SIGCONT in case the process is stopped. An end by SIGTERM is then not a failure.
  void terminate();
  // Does nothing once the end has been seen.
  void send_signal(int signal);

  // Both return nothing while the process is still running. poll_end() does not wait.
  std::optional<WorkerEnd> poll_end();
  std::optional<WorkerEnd> wait_for(std::chrono::milliseconds timeout);
  // Whether one of those two functions has returned the end.
  bool end_was_reported() const noexcept { return end_was_reported_.load(); }

 private:
  const pid_t pid_;
  const bool is_own_child_;
  const UniqueFd pidfd_;
  std::atomic<bool> terminate_requested_{false};
  std::atomic<bool> end_was_reported_{false};
  std::mutex mutex_;  // guards `end_`, and keeps the process from being reaped while a signal is sent
  std::optional<WorkerEnd> end_;
};

// A source that calls `handler` once, when the process has ended. Throws Error.
std::shared_ptr<Source> make_process_end_source(std::shared_ptr<ProcessWatch> process,
                                                std::function<void(const WorkerEnd&)> handler);

// Blocks until `parent`, which forked this process, has ended.
void wait_for_end_of_parent(pid_t parent);

}  // namespace cqpoll::detail
