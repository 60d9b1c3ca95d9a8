#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "cqpoll/protobuf.h"
#include "transport/adapters/protobuf/dispatcher.h"
#include "transport/adapters/protobuf/session.h"
#include "transport/adapters/stream/inherited.h"
#include "transport/adapters/stream/weak_pointers.h"

namespace cqpoll::detail {

// Makes a session for each accepted connection, and closes the sessions when the server is destroyed. The server and
// its listener's hook share ownership. Any thread may call.
class ServerCore {
 public:
  explicit ServerCore(std::shared_ptr<Dispatcher> dispatcher) : dispatcher_(std::move(dispatcher)) {}

  Handlers accept(const Connection& connection) {
    const std::lock_guard lock(mutex_);
    if (dispatcher_->is_closed()) {
      connection.abort();
      return {};
    }
    const auto session = make_uninherited<Session>(dispatcher_, connection);
    prune_and_append(sessions_, session);
    return session->handlers();
  }

  bool is_inherited() const { return dispatcher_->is_inherited(); }

  // The sessions stay open until the running handlers have returned, so that those handlers' replies are delivered.
  // Closing the listener waits for the pollers, and so for the handlers that run on them.
  void close(const Listener& listener) {
    // The dispatcher closes first, so a concurrent accept() either makes no session or adds its session in time.
    dispatcher_->close();
    std::unique_lock lock(mutex_);
    const std::vector<std::weak_ptr<Session>> sessions = std::move(sessions_);
    lock.unlock();
    for (const auto& each : sessions) {
      if (const auto session = each.lock()) session->cancel_all();
    }
    listener.close();
    dispatcher_->await_handlers();
    for (const auto& each : sessions) {
      if (const auto session = each.lock()) session->close();
    }
  }

 private:
  const std::shared_ptr<Dispatcher> dispatcher_;
  std::mutex mutex_;  // guards `sessions_`
  std::vector<std::weak_ptr<Session>> sessions_;
};

}  // namespace cqpoll::detail

namespace cqpoll::rpc {

Server::Server(const Transport& transport, std::string_view address,
               const std::vector<google::protobuf::Service*>& services, Executor executor, const ServerOptions& options)
    : core_(detail::make_uninherited<detail::ServerCore>(
          detail::make_uninherited<detail::Dispatcher>(services, std::move(executor), options))),
      listener_(transport.listen(
          address, [core = core_](Connection& peer) { return core->accept(peer); }, options.listen)) {}

Server::~Server() {
  if (!core_->is_inherited()) core_->close(listener_);
}

}  // namespace cqpoll::rpc
