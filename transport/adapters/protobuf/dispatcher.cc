#include "transport/adapters/protobuf/dispatcher.h"

#include <google/protobuf/descriptor.h>

#include <chrono>
#include <utility>

namespace cqpoll::detail {
namespace {

constinit thread_local const Dispatcher::Entry* innermost_entry = nullptr;

}  // namespace

Dispatcher::Dispatcher(const std::vector<google::protobuf::Service*>& services, rpc::Executor handler_executor,
                       const rpc::ServerOptions& options)
    : executor(std::move(handler_executor)), max_calls(options.max_calls), max_bytes(options.max_bytes) {
  if (max_calls == 0 || max_bytes == 0) throw Error(Errc::invalid_option, "max_calls and max_bytes must be at least 1");
  for (google::protobuf::Service* service : services) {
    if (service == nullptr) throw Error(Errc::invalid_option, "a server cannot have a null service");
    const google::protobuf::ServiceDescriptor& descriptor = *service->GetDescriptor();
    for (int index = 0; index < descriptor.method_count(); ++index) {
      const google::protobuf::MethodDescriptor* method = descriptor.method(index);
      const bool is_new = methods_.emplace(method->full_name(), Method{service, method}).second;
      if (!is_new)
        throw Error(Errc::invalid_option, "a server can have only one " + std::string(descriptor.full_name()));
    }
  }
}

const Dispatcher::Method* Dispatcher::find(std::string_view name) const {
  const auto found = methods_.find(name);
  return found != methods_.end() ? &found->second : nullptr;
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

void Dispatcher::close() {
  const std::lock_guard lock(mutex_);
  is_closed_.store(true);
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
