#include "transport/adapters/asio/waitlist.h"

#include "transport/adapters/asio/drive.h"
#include "transport/adapters/asio/service.h"

namespace cqpoll::detail {

namespace {

namespace net = boost::asio;
using ContextExecutor = net::io_context::executor_type;

// Hands out the operation's own room for a queue node.
template <class T>
struct NodeAllocator {
  using value_type = T;

  explicit NodeAllocator(AsyncOperation* of) : operation(of) {}
  template <class Other>
  NodeAllocator(const NodeAllocator<Other>& other) : operation(other.operation) {}
  bool operator==(const NodeAllocator&) const = default;

  T* allocate(std::size_t /*one*/) const {
    static_assert(sizeof(T) <= sizeof(AsyncOperation::queue_node));
    return reinterpret_cast<T*>(operation->queue_node.data());
  }
  void deallocate(T* /*node*/, std::size_t /*one*/) const {}

  AsyncOperation* operation;
};

void count_as_work(AsyncOperation& operation, const net::any_io_executor& executor) {
  if (executor.target_type() == typeid(ContextExecutor)) {
    operation.context_work.emplace(*executor.target<ContextExecutor>());
  } else {
    operation.other_work = net::prefer(executor, net::execution::outstanding_work.tracked);
  }
}

// The executor is copied first, as the operation may be gone before this returns.
void hand_over(OperationPtr operation) {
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

Waitlist::Waitlist(std::shared_ptr<Monitor> monitor, const net::any_io_executor& executor)
    : monitor_(std::move(monitor)),
      service_(net::use_service<Service>(net::query(executor, net::execution::context))),
      drive_(service_.drive()) {
  service_.add(*this);
  const Monitor::Lock lock = monitor_->lock();
  monitor_->observe(this);
}

Waitlist::~Waitlist() {  // NOLINT(bugprone-exception-escape)
  cancel(nullptr);
  Monitor::Lock lock = monitor_->lock();
  monitor_->observe(nullptr);
  monitor_->close(std::move(lock));
  service_.remove(*this, monitor_);
  if (drive_) drive_->hurry();
}

void Waitlist::post(OperationPtr operation, const net::any_io_executor& executor) {
  count_as_work(*operation, executor);
  hand_over(std::move(operation));
}

bool Waitlist::attempt_first(Action& action, Monitor::Lock& lock) {
  const auto attempt = [&] {
    lock = monitor_->lock();
    if (!lane_of(action).empty() || !action.attempt(*monitor_)) return false;
    lock.unlock();
    return true;
  };
  return drive_ && action.lane == Action::Lane::out ? drive_->as_callback(attempt) : attempt();
}

void Waitlist::start(OperationPtr operation, const net::any_io_executor& executor) {
  Action& action = operation->action();
  Monitor::Lock lock;
  if (attempt_first(action, lock)) {
    if (drive_) drive_->hurry();
    return post(std::move(operation), executor);
  }
  if (service_.is_shut_down()) return;
  count_as_work(*operation, executor);
  lane_of(action).push(std::move(operation));
}

void Waitlist::perform(Action& action) {
  Monitor::Lock lock;
  if (!attempt_first(action, lock)) {
    wait_on(*monitor_, lock, drive_.get(), [&] { return action.attempt(*monitor_); });
    lock.unlock();
  }
  if (drive_) drive_->poll();  // or what it has queued would wait until the context runs
}

void Waitlist::cancel(const void* canceller) noexcept {  // NOLINT(bugprone-exception-escape)
  OperationQueue cancelled;
  Monitor::Lock lock = monitor_->lock();
  for (OperationQueue& lane : lanes_) {
    OperationQueue kept;
    while (!lane.empty())
      (canceller == nullptr || lane.front().canceller == canceller ? cancelled : kept).push(lane.pop());
    while (!kept.empty()) lane.push(kept.pop());
  }
  lock.unlock();
  while (!cancelled.empty()) {
    cancelled.front().action().error = net::error::operation_aborted;
    hand_over(cancelled.pop());
  }
}

void Waitlist::move_all_to(OperationQueue& abandoned) {
  const Monitor::Lock lock = monitor_->lock();
  for (OperationQueue& lane : lanes_) {
    while (!lane.empty()) abandoned.push(lane.pop());
  }
}

// Without the lock, as an executor that has shut down destroys the handler, and so perhaps this.
void Waitlist::on_change(Monitor::Lock lock) noexcept {  // NOLINT(bugprone-exception-escape)
  OperationQueue ended;
  for (OperationQueue& lane : lanes_) {
    while (!lane.empty() && lane.front().action().attempt(*monitor_)) ended.push(lane.pop());
  }
  if (drive_ && !ended.empty() && drive_->can_complete(ended.front())) drive_->complete_after_turn(ended.pop());
  if (ended.empty()) return;
  const Service::Handover handover(service_);
  lock.unlock();
  while (!ended.empty()) hand_over(ended.pop());
}

}  // namespace cqpoll::detail
