#include "transport/adapters/protobuf/server_core.h"
#include "transport/adapters/protobuf/session.h"

namespace cqpoll::detail {

ServerCore::ServerCore(const std::vector<google::protobuf::Service*>& services, rpc::Executor handlers_on,
                       const rpc::ServerOptions& options)
    : executor(std::move(handlers_on)), max_calls(options.max_calls), max_bytes(options.max_bytes) {
  if (max_calls == 0 || max_bytes == 0) throw Error(Errc::invalid_option, "max_calls and max_bytes must be at least 1");
  for (google::protobuf::Service* service : services) {
    if (service == nullptr) throw Error(Errc::invalid_option, "a server cannot have a null service");
    const google::protobuf::ServiceDescriptor& described = *service->GetDescriptor();
    for (int index = 0; index < described.method_count(); ++index) {
      const google::protobuf::MethodDescriptor* method = described.method(index);
      if (!methods_.emplace(method->full_name(), Method{service, method}).second)
        throw Error(Errc::invalid_option, "a server can have only one " + described.full_name());
    }
  }
}

const ServerCore::Method* ServerCore::find(std::string_view name) const {
  const auto found = methods_.find(name);
  return found != methods_.end() ? &found->second : nullptr;
}

Handlers ServerCore::accept(const Connection& connection) {
  const std::lock_guard lock(mutex_);
  if (is_closed()) return {};
  const auto session = std::make_shared<Session>(shared_from_this(), connection);
  if (sessions_.size() == sessions_.capacity())
    std::erase_if(sessions_, [](const auto& each) { return each.expired(); });
  sessions_.emplace_back(session);
  return session->handlers();
}

bool ServerCore::enter() {
  const std::lock_guard lock(mutex_);
  running_ += is_closed() ? 0 : 1;
  return !is_closed();
}

void ServerCore::leave() {
  const std::lock_guard lock(mutex_);
  if (--running_ == 0 && is_closed()) has_left_.notify_all();
}

void ServerCore::close() {
  std::unique_lock lock(mutex_);
  is_closed_.store(true);
  const std::vector<std::weak_ptr<Session>> sessions = std::move(sessions_);
  lock.unlock();
  for (const auto& each : sessions) {
    if (const auto session = each.lock()) session->close();
  }
}

void ServerCore::await_handlers() {
  std::unique_lock lock(mutex_);
  has_left_.wait(lock, [this] { return running_ == 0; });
}

}  // namespace cqpoll::detail

namespace cqpoll::rpc {

Server::Server(const Transport& transport, std::string_view address,
               const std::vector<google::protobuf::Service*>& services, Executor executor, const ServerOptions& options)
    : core_(std::make_shared<detail::ServerCore>(services, std::move(executor), options)),
      listener_(transport.listen(
          address, [core = core_](Connection& peer) { return core->accept(peer); }, options.listen)) {}

// Closing the listener waits for the pollers, and so for handlers that run there.
Server::~Server() {
  core_->close();
  listener_.close();
  core_->await_handlers();
}

}  // namespace cqpoll::rpc
