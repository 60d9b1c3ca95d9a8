#include "transport/adapters/protobuf/dispatcher.h"

#include <google/protobuf/descriptor.h>

#include <utility>

namespace cqpoll::detail {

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
      if (!is_new) throw Error(Errc::invalid_option, "a server can have only one " + descriptor.full_name());
    }
  }
}

const Dispatcher::Method* Dispatcher::find(std::string_view name) const {
  const auto found = methods_.find(name);
  return found != methods_.end() ? &found->second : nullptr;
}

bool Dispatcher::try_enter() {
  const std::lock_guard lock(mutex_);
  if (is_closed()) return false;
  ++running_;
  return true;
}

void Dispatcher::leave() {
  const std::lock_guard lock(mutex_);
  --running_;
  if (running_ == 0 && is_closed()) has_left_.notify_all();
}

void Dispatcher::close() {
  const std::lock_guard lock(mutex_);
  is_closed_.store(true);
}

void Dispatcher::await_handlers() {
  std::unique_lock lock(mutex_);
  has_left_.wait(lock, [this] { return running_ == 0; });
}

}  // namespace cqpoll::detail
