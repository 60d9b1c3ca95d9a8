#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <memory>

#include "transport/adapters/asio/context_service.h"
#include "transport/adapters/asio/operation_queue.h"
#include "transport/adapters/stream/monitor.h"

namespace cqpoll::detail {

class ContextPoller;

// The operations that wait on one open stream or acceptor, which owns this object. The monitor is the stream's Pipe or
// the acceptor's AcceptQueue. The thread that changes the monitor, usually a poller, retries the operations and posts
// the completions to the I/O object's executor.
//
// The public calls are for the thread that is using the I/O object.
class PendingOperations final : public std::enable_shared_from_this<PendingOperations>,
                                Monitor::Observer,
                                ContextService::OperationOwner {
 public:
  PendingOperations(std::shared_ptr<Monitor> monitor, const boost::asio::any_io_executor& executor);
  PendingOperations(const PendingOperations&) = delete;
  // Cancels all operations and closes the monitor.
  //
  // This destructor and cancel() could throw only if an executor were empty, and no executor is.
  ~PendingOperations();  // NOLINT(bugprone-exception-escape)

  Monitor& monitor() const { return *monitor_; }
  // An operation has missed its deadline, which has closed the monitor.
  bool has_timed_out() const { return has_timed_out_.load(); }

  // Posts the completion of an operation that has ended without ever waiting.
  static void post(OperationPtr operation, const boost::asio::any_io_executor& executor);
  // Attempts the operation, and queues it if it has to wait. The handler never runs inside this call.
  void start(OperationPtr operation, const boost::asio::any_io_executor& executor, Monitor::Deadline deadline);
  // Blocks until the action has ended.
  void perform(Action& action);
  // Ends the operations whose cancellation_key is `key` with operation_aborted. A null key cancels all operations.
  void cancel(const void* key) noexcept;  // NOLINT(bugprone-exception-escape)

 private:
  // Any thread may call these two.
  void move_all_to(OperationQueue& abandoned) override;
  void on_change(Monitor::Lock lock) override;

  // The timers call this on the I/O object's executor. The operation whose timer has fired may have ended meanwhile.
  void end_if_overdue();
  // Ends each operation for which `error_of` returns an error.
  template <class ErrorOf>
  void end_operations(ErrorOf error_of);
  void close_after_timeout();

  // Attempts a new action, unless earlier operations wait in its direction. Returns true if the action has ended.
  // Otherwise it returns with the monitor's lock in `lock`, so that the caller can wait without missing a change.
  bool attempt_first(Action& action, Monitor::Lock& lock);
  OperationQueue& queue_of(const Action& action) { return queues_[static_cast<std::size_t>(action.direction)]; }

  const std::shared_ptr<Monitor> monitor_;
  ContextService& service_;
  const std::shared_ptr<ContextPoller> poller_;  // null if the context has no driver
  std::array<OperationQueue, 2> queues_;         // one for each direction, guarded by the monitor's lock
  std::atomic<bool> has_timed_out_{false};
};

}  // namespace cqpoll::detail
