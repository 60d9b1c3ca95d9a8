#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "cqpoll/poller.h"

namespace cqpoll {

struct WorkerEnd {
  pid_t pid = 0;
  // Neither of these two is set if other code collected the process's status first.
  std::optional<int> exit_code;
  std::optional<int> signal;
  // False for exit code 0, and for a SIGTERM that terminate() sent.
  bool failed = false;
  // Such as "worker 4242 was ended by signal 11 (Segmentation fault)".
  std::string description;
};

struct WorkerOptions {
  // The worker is killed when this process ends, in whatever way. For this to hold after the worker calls exec, start
  // the worker on the main thread.
  bool end_with_parent = true;
  // How long the destructor waits between SIGTERM and SIGKILL.
  std::chrono::milliseconds grace{5000};
};

// Starts or watches another process, and reports how that process ended. A Worker installs no signal handler, and reaps
// only a process that it started. Every call is safe on any thread. In a forked child the calls throw Error, with
// Errc::forked.
class Worker {
 public:
  // Forks. The child runs `body`, with the default action for SIGTERM, and exits with the code that `body` returns. The
  // child runs none of the parent's exit handlers, and flushes only standard output and standard error. Throws Error.
  [[nodiscard]] static Worker start(const std::function<int()>& body, const WorkerOptions& options = {});
  // Watches a process that other code started and will reap. Throws Error if there is no such process.
  [[nodiscard]] static Worker watch(pid_t pid);

  Worker(Worker&& other) noexcept;
  Worker& operator=(Worker&& other) noexcept;
  // Ends and reaps the process if start() made it, and logs its failure if no call has reported that failure. In a
  // callback, the destructor does not wait: it starts a thread that does.
  ~Worker();

  pid_t pid() const noexcept;

  // Asks the process to end, with SIGTERM. A stopped process is continued, so that it gets the signal.
  void terminate() const;

  WorkerEnd wait() const;
  std::optional<WorkerEnd> wait_for(std::chrono::milliseconds timeout) const;

  // Calls `handler` once, on `poller`, when the process has ended. It replaces any earlier handler. Until then each
  // turn of the poller makes a system call, so pass Runtime::background(). Throws Error.
  void on_end(const PollerHandle& poller, std::function<void(const WorkerEnd&)> handler);

 private:
  class State;
  explicit Worker(std::shared_ptr<State> state);
  State& state() const;

  std::shared_ptr<State> state_;
};

}  // namespace cqpoll
