#include "transport/adapters/asio/pending_operations.h"

#include <boost/beast/core/error.hpp>
#include <new>
#include <utility>

#include "transport/adapters/asio/context_poller.h"

namespace cqpoll::detail {

namespace {

namespace net = boost::asio;
using ContextExecutor = net::io_context::executor_type;

// Gives an io_context the storage that an operation reserves for its queue node, so that posting allocates nothing.
template <class T>
struct NodeAllocator {
  using value_type = T;

  explicit NodeAllocator(AsyncOperation* of) : operation(of) {}
  template <class Other>
  NodeAllocator(const NodeAllocator<Other>& other) : operation(other.operation) {}
  bool operator==(const NodeAllocator&) const = default;

  T* allocate(std::size_t /*count*/) const {
    static_assert(sizeof(T) <= sizeof(AsyncOperation::queue_node));
    return reinterpret_cast<T*>(operation->queue_node.data());
  }
  void deallocate(T* /*node*/, std::size_t /*count*/) const {}

  AsyncOperation* operation;
};

// Returns true if the action has ended.
bool attempt(Action& action, Monitor& monitor) noexcept try {
  return action.attempt(monitor);
} catch (const std::bad_alloc&) {
  action.error = net::error::no_memory;
  return true;
}

// Keeps the executor's context from running out of work until the operation has completed.
void count_as_work(AsyncOperation& operation, const net::any_io_executor& executor) {
  if (executor.target_type() == typeid(ContextExecutor)) {
    operation.context_work.emplace(*executor.target<ContextExecutor>());
  } else {
    operation.other_work = net::prefer(executor, net::execution::outstanding_work.tracked);
  }
}

// Another thread may complete and free the operation before execute() returns, so execute() is called on a copy of the
// executor, which require() makes.
void post_completion(OperationPtr operation) {
  AsyncOperation& ended = *operation;
  auto complete = [operation = std::move(operation)]() mutable { operation.release()->complete(); };
  if (ended.context_work) {
    net::require(ended.context_work->get_executor(), net::execution::blocking.never,
                 net::execution::allocator(NodeAllocator<void>(&ended)))
        .execute(std::move(complete));
  } else {
    net::require(ended.other_work, net::execution::blocking.never).execute(std::move(complete));
  }
}

}  // namespace

PendingOperations::PendingOperations(std::shared_ptr<Monitor> monitor, const net::any_io_executor& executor)
    : monitor_(std::move(monitor)),
      service_(ContextService::of(net::query(executor, net::execution::context))),
      poller_(service_.poller()) {
  service_.add(*this);
  const Monitor::Lock lock = monitor_->lock();
  monitor_->observe(this);
}

PendingOperations::~PendingOperations() {  // NOLINT(bugprone-exception-escape)
  cancel(nullptr);
  Monitor::Lock lock = monitor_->lock();
  monitor_->observe(nullptr);
  monitor_->close(std::move(lock));
  service_.remove(*this);
  if (poller_) poller_->skip_next_spin();
}

void PendingOperations::post(OperationPtr operation, const net::any_io_executor& executor) {
  count_as_work(*operation, executor);
  post_completion(std::move(operation));
}

bool PendingOperations::attempt_first(Action& action, Monitor::Lock& lock) {
  const auto attempt_if_first = [&] {
    lock = monitor_->lock();
    if (!queue_of(action).empty() || !attempt(action, *monitor_)) return false;
    lock.unlock();
    return true;
  };
  // A send from the poller's own callback is posted at once, without passing through the poller's queue.
  if (poller_ && action.direction == Action::Direction::out) return poller_->run_as_callback(attempt_if_first);
  return attempt_if_first();
}

void PendingOperations::start(OperationPtr operation, const net::any_io_executor& executor,
                              Monitor::Deadline deadline) {
  Action& action = operation->action();
  const bool has_deadline = deadline != Monitor::Deadline::max();
  if (has_deadline && Monitor::Deadline::clock::now() >= deadline) {
    action.error = boost::beast::error::timeout;
    close_after_timeout();
    post(std::move(operation), executor);
    return;
  }
  Monitor::Lock lock;
  if (attempt_first(action, lock)) {
    if (poller_) poller_->skip_next_spin();
    post(std::move(operation), executor);
    return;
  }
  if (service_.is_shut_down()) return;
  if (has_deadline) {
    operation->timer = std::make_unique<net::steady_timer>(executor, deadline);
    operation->timer->async_wait([weak = weak_from_this()](const boost::system::error_code& cancelled) {
      if (cancelled) return;
      if (const auto self = weak.lock()) self->end_if_overdue();
    });
  }
  count_as_work(*operation, executor);
  queue_of(action).push(std::move(operation));
}

void PendingOperations::perform(Action& action) {
  Monitor::Lock lock;
  if (!attempt_first(action, lock)) {
    poll_until(*monitor_, lock, poller_.get(), [&] { return attempt(action, *monitor_); });
    lock.unlock();
  }
  // Without this poll, whatever the action has queued on the poller would wait until the context runs.
  if (poller_) poller_->poll();
}

template <class ErrorOf>
void PendingOperations::end_operations(ErrorOf error_of) {
  OperationQueue ended;
  // In a forked child, a lock that is held means that the fork copied the queues in mid-change.
  Monitor::Lock lock = monitor_->is_inherited() ? monitor_->try_lock() : monitor_->lock();
  if (!lock) return;
  for (OperationQueue& queue : queues_) {
    OperationQueue kept;
    while (!queue.empty()) {
      const boost::system::error_code error = error_of(queue.front());
      queue.front().action().error = error;
      (error ? ended : kept).push(queue.pop());
    }
    while (!kept.empty()) queue.push(kept.pop());
  }
  lock.unlock();
  while (!ended.empty()) post_completion(ended.pop());
}

void PendingOperations::cancel(const void* key) noexcept {  // NOLINT(bugprone-exception-escape)
  end_operations([key](const AsyncOperation& operation) {
    const bool is_meant = key == nullptr || operation.cancellation_key == key;
    return is_meant ? make_error_code(net::error::operation_aborted) : boost::system::error_code();
  });
}

void PendingOperations::end_if_overdue() {
  end_operations([this, now = Monitor::Deadline::clock::now()](const AsyncOperation& operation) {
    if (!operation.timer || operation.timer->expiry() > now) return boost::system::error_code();
    has_timed_out_.store(true);
    return make_error_code(boost::beast::error::timeout);
  });
  if (has_timed_out()) close_after_timeout();
}

void PendingOperations::close_after_timeout() {
  has_timed_out_.store(true);
  cancel(nullptr);
  if (monitor_->is_inherited()) return;
  monitor_->close(monitor_->lock());
  if (poller_) poller_->skip_next_spin();
}

void PendingOperations::move_all_to(OperationQueue& abandoned) {
  const Monitor::Lock lock = monitor_->lock();
  for (OperationQueue& queue : queues_) {
    while (!queue.empty()) abandoned.push(queue.pop());
  }
}

void PendingOperations::on_change(Monitor::Lock lock) {
  OperationQueue ended;
  for (OperationQueue& queue : queues_) {
    while (!queue.empty() && attempt(queue.front().action(), *monitor_)) ended.push(queue.pop());
  }
  if (poller_ && !ended.empty() && poller_->can_complete_after_turn(ended.front())) {
    poller_->complete_after_turn(ended.pop());
  }
  if (ended.empty()) return;
  // Post without the lock, and use no member afterwards. An executor that has shut down destroys the handler at once,
  // and the handler may own the I/O object and therefore this object.
  const ContextService::PostGuard guard(service_);
  lock.unlock();
  while (!ended.empty()) post_completion(ended.pop());
}

}  // namespace cqpoll::detail
