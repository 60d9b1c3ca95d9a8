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

// One run of a group, from a start to its stop: the pollers and the threads that drive them. The threads share its
// ownership, so the group may go first. Every call is safe on any thread.
class PollerThreads final : public ExitForkListener {
 public:
  // Returns once each thread is pinned and past its start hook. Throws Error.
  static std::shared_ptr<PollerThreads> start(const PollerGroupOptions& options);
  explicit PollerThreads(const PollerGroupOptions& options);
  ~PollerThreads();

  void request_stop() noexcept;
  // Returns false if a thread is still in a callback when the stuck timeout, counted from the first call, is over.
  bool join() noexcept;
  RunState state() const noexcept;

  std::vector<PollerHandle> pollers() const;
  std::vector<int> cpus() const;

  void begin_exit() noexcept override;
  void finish_exit() noexcept override;
  void on_fork() noexcept override;

 private:
  struct Member {
    std::shared_ptr<PollerCore> poller;
    CpuAssignment seat;
    std::optional<pthread_t> thread;  // not std::thread, which cannot be joined with a deadline
    bool working = false;
  };

  static int launch(const std::shared_ptr<PollerThreads>& crew, std::size_t index);
  void work(std::size_t index) noexcept;
  // With the mutex held.
  void note_done(Member& member);
  void start_deadline();

  const ForkGeneration generation_;
  const PollerGroupOptions options_;
  const std::vector<int> allowed_cpus_;
  std::vector<Member> members_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::size_t started_ = 0;
  std::size_t working_ = 0;
  std::size_t joining_ = 0;  // callers of join() that have taken threads away
  int pin_error_ = 0;
  std::chrono::steady_clock::time_point give_up_at_{};
  bool gave_up_ = false;
};

}  // namespace cqpoll::detail
