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
  // Neither is set if something else collected the status first.
  std::optional<int> exit_code;
  std::optional<int> signal;
  // False for exit code 0, and for a SIGTERM that terminate() sent.
  bool failed = false;
  // Such as "worker 4242 was ended by signal 11 (Segmentation fault)".
  std::string description;
};

struct WorkerOptions {
  // The worker is killed when this process ends, however it does. If the worker then calls exec, start it on the main
  // thread.
  bool end_with_parent = true;
  // How long the destructor waits between SIGTERM and SIGKILL.
  std::chrono::milliseconds grace{5000};
};

// Another process, and how it ended. It installs no signal handler, and collects no status but that of a worker which
// it started. Every call is safe on any thread; in a forked child they throw Error, with Errc::forked.
class Worker {
 public:
  // Forks. The child runs `body`, with SIGTERM at its default, and ends with what that returns; it runs none of the
  // parent's exit handlers, and flushes only standard output and error. Throws Error.
  [[nodiscard]] static Worker start(const std::function<int()>& body, const WorkerOptions& options = {});
  // A process that something else started, and will reap. Throws Error if there is none.
  [[nodiscard]] static Worker watch(pid_t pid);

  Worker(Worker&& other) noexcept;
  Worker& operator=(Worker&& other) noexcept;
  // Ends and reaps a worker that it started, and logs a failure that nobody has been told of. In a callback, it leaves
  // the waiting to a thread of its own.
  ~Worker();

  pid_t pid() const noexcept;

  // Asks it to end, with SIGTERM, even if it is stopped.
  void terminate() const;

  WorkerEnd wait() const;
  std::optional<WorkerEnd> wait_for(std::chrono::milliseconds timeout) const;

  // Calls `handler` once, on that poller, when the worker has ended; in place of any earlier one. Each turn of the
  // poller then makes a system call, so give it Runtime::background(). Throws Error.
  void on_end(const PollerHandle& poller, std::function<void(const WorkerEnd&)> handler);

 private:
  class State;
  explicit Worker(std::shared_ptr<State> state);
  State& state() const;

  std::shared_ptr<State> state_;
};

}  // namespace cqpoll
