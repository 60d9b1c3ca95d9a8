#pragma once

#include <pthread.h>

#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "cqpoll/poller_group.h"
#include "runtime/cpus.h"
#include "runtime/poller_core.h"

namespace cqpoll::detail {

// One run of a group, from a start to its stop: the pollers, and the threads that drive them. Each thread shares the
// ownership of this object, so the PollerGroup may be destroyed first. Any thread may call it.
class PollerThreads final : public ExitForkListener {
 public:
  // Returns once every thread is pinned and has run its start hook. Throws Error.
  static std::shared_ptr<PollerThreads> start(const PollerGroupOptions& options, bool stops_last);
  PollerThreads(const PollerGroupOptions& options, bool stops_last);
  ~PollerThreads();

  void request_stop() noexcept;
  // Waits for the threads to end. Returns false if a thread is still in a callback after the stuck timeout, which is
  // counted from the first call, or from the last turn in which a source lingered.
  bool join() noexcept;
  RunState state() const noexcept;

  std::vector<PollerHandle> pollers() const;
  std::vector<int> cpus() const;

  void begin_exit() noexcept override;
  void finish_exit() noexcept override;
  bool stops_last() const noexcept override { return stops_last_; }
  void on_fork() noexcept override;

 private:
  struct Slot {
    std::shared_ptr<PollerCore> poller;
    CpuAssignment assignment;
    std::optional<pthread_t> thread;  // not std::thread, which cannot be joined with a deadline
    bool is_running = false;          // the thread was launched, and has not yet finished with its poller
  };

  static int launch(const std::shared_ptr<PollerThreads>& self, std::size_t index);
  void run_thread(std::size_t index) noexcept;
  // The caller of these three must hold the mutex.
  void note_finished(Slot& slot);
  void note_wait_start();
  std::chrono::steady_clock::time_point join_deadline() const;

  const ForkGeneration generation_;
  const PollerGroupOptions options_;
  const bool stops_last_;
  const std::vector<int> allowed_cpus_;
  std::vector<Slot> slots_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::size_t started_ = 0;
  std::size_t running_ = 0;
  std::size_t joining_ = 0;  // callers of join() that are joining threads outside the mutex
  int pin_error_ = 0;
  std::chrono::steady_clock::time_point wait_start_{};
  bool timed_out_ = false;
};

}  // namespace cqpoll::detail
