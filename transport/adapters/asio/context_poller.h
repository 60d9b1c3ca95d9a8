#pragma once

#include <atomic>
#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <chrono>
#include <memory>
#include <optional>

#include "cqpoll/poller_group.h"
#include "transport/adapters/asio/operation_queue.h"
#include "transport/adapters/stream/monitor.h"

namespace cqpoll::detail {

// The poller behind an asio::Driver. It polls in turns: a turn is a short handler of the io_context, which schedules
// the next turn before it returns. The scheduled turn shares ownership of this object.
//
// Any thread may call. A try-lock lets only one thread at a time use the Poller.
class ContextPoller : public std::enable_shared_from_this<ContextPoller> {
 public:
  ContextPoller(boost::asio::io_context& context, const PollerGroupOptions& options);

  // Schedules the first turn.
  void start() { defer_turn(shared_from_this()); }
  // Destroys the Poller, which runs its last callbacks on this thread.
  void stop() noexcept;
  const PollerHandle& handle() const { return handle_; }
  bool is_running() const { return handle_.state() == RunState::running; }

  // Call this when work waits in the context's queue or the poller's queue. The next turn then polls only once.
  // Relaxed: the flag is only a hint, and the context's queue orders the store before that turn.
  void skip_next_spin() { skips_next_spin_.store(true, std::memory_order_relaxed); }

  // Calls `attempt` and returns its result. If no other thread is using the poller, `attempt` runs as a callback of the
  // poller, so that the messages that it sends are posted at once.
  template <class Attempt>
  bool run_as_callback(const Attempt& attempt) {
    struct Call final : Task {
      explicit Call(const Attempt& to_call) : function(to_call) {}
      void run() noexcept override { result = function(); }

      const Attempt& function;
      bool result = false;
    };
    Call call(attempt);
    if (try_run_now(call)) return call.result;
    return attempt();
  }

  // A blocking call may keep the context from running any turn, so it polls with these two. If there is no work,
  // poll_or_wait() may sleep for up to a millisecond.
  void poll() { poll_for(0); }
  void poll_or_wait() { poll_for(1); }

  // Each turn can complete one operation that ended during the turn, which saves that operation a trip through the
  // context's queue. Call complete_after_turn() only if can_complete_after_turn() has just returned true.
  bool can_complete_after_turn(const AsyncOperation& operation) const;
  void complete_after_turn(OperationPtr operation) { ended_ = std::move(operation); }

 private:
  using Clock = std::chrono::steady_clock;

  bool try_lock() { return !is_locked_.exchange(true); }
  // Release: the next thread that takes the lock must see what this thread did.
  void unlock() { is_locked_.store(false, std::memory_order_release); }

  // These take the lock themselves.
  bool try_run_now(Task& task);
  void poll_for(int milliseconds);
  void run_turn(std::shared_ptr<ContextPoller> self);

  void defer_turn(std::shared_ptr<ContextPoller> self);

  // These need the lock.
  bool has_spun_enough();
  void sleep(std::shared_ptr<ContextPoller> self);
  void wake();

  const boost::asio::io_context::executor_type executor_;
  const ForkGeneration generation_;
  const PollerGroupOptions options_;
  std::optional<Poller> poller_;  // needs the lock; empty after stop()
  const PollerHandle handle_;
  std::atomic<bool> is_locked_{false};
  std::atomic<bool> skips_next_spin_{false};

  // Only the thread that holds the lock may use the remaining members.
  std::optional<boost::asio::posix::stream_descriptor> descriptor_;  // empty if the poller never sleeps
  std::optional<Clock::time_point> idle_since_;
  bool was_idle_ = false;   // the last turn found no work
  bool is_asleep_ = false;  // the next turn waits for `descriptor_`
  bool is_in_turn_ = false;
  OperationPtr ended_;  // the operation that the current turn will complete
};

// Monitor::wait() for a thread that may be the only one that can drive the poller: it polls while it waits. `poller` is
// null if the context has no driver.
template <class Condition>
void poll_until(Monitor& monitor, Monitor::Lock& lock, ContextPoller* poller, Condition condition) {
  while (poller != nullptr && poller->handle().state() != RunState::stopped) {
    if (condition()) return;
    lock.unlock();
    poller->poll_or_wait();
    lock.lock();
  }
  monitor.wait(lock, condition);
}

}  // namespace cqpoll::detail
