#pragma once

#include <boost/asio/posix/stream_descriptor.hpp>

#include "cqpoll/poller_group.h"
#include "transport/adapters/asio/operation_queue.h"
#include "transport/adapters/stream/monitor.h"

namespace cqpoll::detail {

// A poller that runs in short turns among an io_context's handlers. Any thread: whoever finds it free may take it.
class Drive : public std::enable_shared_from_this<Drive> {
 public:
  Drive(boost::asio::io_context& context, const PollerGroupOptions& options);

  void start();
  void stop() noexcept;
  const PollerHandle& handle() const { return handle_; }
  bool is_running() const { return handle_.state() == RunState::running; }

  // Something waits in the context's queue or the poller's, so the next turn is not to spin.
  // Relaxed: a hint, and the context's queue orders it before that turn.
  void hurry() { is_hurried_.store(true, std::memory_order_relaxed); }

  // Calls `attempt`: as a callback of the poller if that is free, so that what it sends leaves at once.
  template <class Attempt>
  bool as_callback(const Attempt& attempt) {
    struct Call final : Task {
      explicit Call(const Attempt& to_call) : function(to_call) {}
      void run() noexcept override { result = function(); }

      const Attempt& function;
      bool result = false;
    } call(attempt);
    return run_now(call) ? call.result : attempt();
  }

  // For a blocking call, which keeps the context from its turns. With nothing to do, the second waits for a moment.
  void poll() { poll_for(0); }
  void poll_or_pause() { poll_for(1); }

  // One operation that ends in a turn is completed by that turn, which saves it the way through the context's queue.
  bool can_complete(const AsyncOperation& operation) const;
  void complete_after_turn(OperationPtr operation) { ended_ = std::move(operation); }

 private:
  using Clock = std::chrono::steady_clock;

  bool try_take() { return !is_taken_.exchange(true); }
  // Release: the next to take it sees what was done.
  void let_go() { is_taken_.store(false, std::memory_order_release); }
  bool run_now(Task& task);
  void poll_for(int milliseconds);
  void post_turn(std::shared_ptr<Drive> self);
  void take_turn(std::shared_ptr<Drive> self);
  bool has_spun_enough();
  void sleep(std::shared_ptr<Drive> self);
  void wake();

  const boost::asio::io_context::executor_type executor_;
  const PollerGroupOptions options_;
  std::optional<Poller> poller_;  // until stop()
  const PollerHandle handle_;
  std::atomic<bool> is_taken_{false};
  std::atomic<bool> is_hurried_{false};

  // The taker's.
  std::optional<boost::asio::posix::stream_descriptor> descriptor_;
  std::optional<Clock::time_point> idle_since_;
  bool was_idle_ = false;
  bool is_asleep_ = false;
  bool is_in_turn_ = false;
  OperationPtr ended_;
};

// Monitor::wait() for a thread that may be the one to drive the poller.
template <class Condition>
void wait_on(Monitor& monitor, Monitor::Lock& lock, Drive* drive, Condition condition,
             Monitor::Deadline deadline = Monitor::Deadline::max()) {
  while (drive != nullptr && drive->is_running()) {
    if (condition() || Monitor::Deadline::clock::now() >= deadline) return;
    lock.unlock();
    drive->poll_or_pause();
    lock.lock();
  }
  monitor.wait(lock, condition, deadline);
}

}  // namespace cqpoll::detail
