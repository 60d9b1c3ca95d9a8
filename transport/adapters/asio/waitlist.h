#pragma once

#include "transport/adapters/asio/operation_queue.h"
#include "transport/adapters/stream/monitor.h"

namespace cqpoll::detail {

class Drive;
class Service;

// The operations that wait on one open stream or acceptor. Whoever changes that carries them out, and hands them to
// their executor. For the I/O object's thread, unless noted.
class Waitlist final : Monitor::Observer {
 public:
  Waitlist(std::shared_ptr<Monitor> monitor, const boost::asio::any_io_executor& executor);
  Waitlist(const Waitlist&) = delete;
  // Closes the monitor.
  // NOLINTNEXTLINE(bugprone-exception-escape): like the two below, only if an executor is empty, and none is
  ~Waitlist();

  Monitor& monitor() const { return *monitor_; }

  // For one that has ended before it began.
  static void post(OperationPtr operation, const boost::asio::any_io_executor& executor);
  void start(OperationPtr operation, const boost::asio::any_io_executor& executor);
  void perform(Action& action);
  // Null stands for all.
  void cancel(const void* canceller) noexcept;  // NOLINT(bugprone-exception-escape)
  // For the service, on any thread.
  void move_all_to(OperationQueue& abandoned);

 private:
  void on_change(Monitor::Lock lock) noexcept override;  // NOLINT(bugprone-exception-escape)
  // On the poller if that takes no hop. Returns with the lock, unless it has ended.
  bool attempt_first(Action& action, Monitor::Lock& lock);
  OperationQueue& lane_of(const Action& action) { return lanes_[static_cast<std::size_t>(action.lane)]; }

  const std::shared_ptr<Monitor> monitor_;
  Service& service_;
  const std::shared_ptr<Drive> drive_;   // null if the context drives no poller
  std::array<OperationQueue, 2> lanes_;  // under the monitor's lock
};

}  // namespace cqpoll::detail
