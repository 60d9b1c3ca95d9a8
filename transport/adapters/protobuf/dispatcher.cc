#include "transport/adapters/protobuf/dispatcher.h"

#include <chrono>
#include <utility>

namespace cqpoll::detail {
namespace {

constinit thread_local const Dispatcher::Entry* innermost_entry = nullptr;

}  // namespace

Dispatcher::Dispatcher(const std::vector<google::protobuf::Service*>& services, rpc::Executor handler_executor,
                       const rpc::ServerOptions& options)
    : executor(std::move(handler_executor)),
      max_calls(options.max_calls),
      max_bytes(options.max_bytes),
      methods(services),
      load(options.max_total_calls, options.max_total_bytes) {
  if (max_calls == 0 || max_bytes == 0) throw Error(Errc::invalid_option, "max_calls and max_bytes must be at least 1");
  if (options.max_total_calls == 0 || options.max_total_bytes == 0) {
    throw Error(Errc::invalid_option,
                "max_total_calls and max_total_bytes must be at least 1; SIZE_MAX means no limit");
  }
}

Dispatcher::Entry::Entry(const std::shared_ptr<Dispatcher>& dispatcher) : outer_(std::exchange(innermost_entry, this)) {
  const std::lock_guard lock(dispatcher->mutex_);
  if (dispatcher->is_closed()) return;
  ++dispatcher->running_;
  dispatcher_ = dispatcher;
}

Dispatcher::Entry::~Entry() {
  innermost_entry = outer_;
  if (!dispatcher_ || dispatcher_->is_inherited()) return;
  const std::lock_guard lock(dispatcher_->mutex_);
  --dispatcher_->running_;
  if (dispatcher_->is_closed()) dispatcher_->has_left_.notify_all();
}

void Dispatcher::begin_drain() {
  const std::lock_guard lock(mutex_);
  if (!is_closed()) phase_.store(Phase::draining);
}

void Dispatcher::close() {
  const std::lock_guard lock(mutex_);
  phase_.store(Phase::closed);
}

void Dispatcher::await_handlers() {
  constexpr std::chrono::milliseconds kCheckInterval{100};
  std::chrono::milliseconds left_at_exit = std::chrono::seconds(5);
  std::size_t on_this_thread = 0;
  for (const Entry* entry = innermost_entry; entry != nullptr; entry = entry->outer_) {
    if (entry->dispatcher_.get() == this) ++on_this_thread;
  }
  std::unique_lock lock(mutex_);
  while (left_at_exit.count() > 0 &&
         !has_left_.wait_for(lock, kCheckInterval, [&] { return running_ == on_this_thread; })) {
    if (is_exiting()) left_at_exit -= kCheckInterval;
  }
}

}  // namespace cqpoll::detail
