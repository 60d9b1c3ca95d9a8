#include <algorithm>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "cqpoll/protobuf.h"
#include "transport/adapters/protobuf/dispatcher.h"
#include "transport/adapters/protobuf/session.h"
#include "transport/adapters/stream/inherited.h"
#include "transport/adapters/stream/weak_pointers.h"

namespace cqpoll::detail {

// Makes a session for each accepted connection, and drains and closes the sessions. The server and its listener's hooks
// share ownership. Any thread may call.
class ServerCore {
 public:
  explicit ServerCore(std::shared_ptr<Dispatcher> dispatcher) : dispatcher_(std::move(dispatcher)) {}

  const Dispatcher& dispatcher() const { return *dispatcher_; }

  ListenOptions listen_options(ListenOptions options) const {
    options.features = kRpcExtensions;
    if (!options.on_foreign) options.takes_brpc = true;
    options.screen = [dispatcher = dispatcher_, screen = std::move(options.screen)](
                         const std::string& address, std::string_view data) -> std::optional<std::string> {
      if (dispatcher->phase() == Dispatcher::Phase::draining) return "the server is draining";
      return screen ? screen(address, data) : std::nullopt;
    };
    return options;
  }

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

  // A client whose handshake is under way would lose its first calls if the listener closed now. So the listener stays
  // for a moment, in which it refuses new hellos, and such a client is told to leave like any other.
  Error drain(const Listener& listener, std::chrono::milliseconds timeout) {
    constexpr std::chrono::milliseconds kCheckInterval{2};
    const Clock::time_point start = Clock::now();
    const Clock::time_point deadline =
        start + std::clamp<std::chrono::milliseconds>(timeout, {}, std::chrono::years(1));
    dispatcher_->begin_drain();
    for (bool is_listening = true;; std::this_thread::sleep_for(kCheckInterval)) {
      const Clock::time_point now = Clock::now();
      if (is_listening && now >= std::min(start + Session::kDrainGrace, deadline)) {
        listener.close();
        is_listening = false;
      }
      Session::Remaining remaining;
      for_each_session([&](Session& session) { session.advance_drain(now, remaining); });
      if (!is_listening && remaining.calls == 0 && remaining.connections == 0) return {};
      if (now < deadline) continue;
      dispatcher_->close();
      for_each_session(std::mem_fn(&Session::close));
      return {Errc::timed_out, "the drain has run out of time, with " + std::to_string(remaining.calls) +
                                   " calls unfinished and " + std::to_string(remaining.connections) +
                                   " connections open"};
    }
  }

  // The sessions stay open until the running handlers have returned, so that those handlers' replies are delivered.
  // Closing the listener waits for the pollers, and so for the handlers that run on them.
  void close(const Listener& listener) {
    // The dispatcher closes first, so a concurrent accept() either makes no session or adds its session in time.
    dispatcher_->close();
    for_each_session(std::mem_fn(&Session::cancel_all));
    listener.close();
    dispatcher_->await_handlers();
    for_each_session(std::mem_fn(&Session::close));
  }

 private:
  using Clock = std::chrono::steady_clock;

  // It needs no memory, and visits without the lock. From the back, it misses no session if accept() prunes the list
  // meanwhile, but it may then visit a session twice.
  template <class Visit>
  void for_each_session(Visit visit) {
    std::unique_lock lock(mutex_);
    for (std::size_t left = sessions_.size(); left != 0; left = std::min(left - 1, sessions_.size())) {
      std::shared_ptr<Session> session = sessions_[left - 1].lock();
      if (!session) continue;
      lock.unlock();
      visit(*std::exchange(session, nullptr));
      lock.lock();
    }
  }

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
          address, [core = core_](Connection& peer) { return core->accept(peer); },
          core_->listen_options(options.listen))) {}

Server::~Server() {
  if (!core_->dispatcher().is_inherited()) core_->close(listener_);
}

Error Server::drain(std::chrono::milliseconds timeout) {
  if (core_->dispatcher().is_inherited()) return {Errc::forked, "the server was made by the parent of this process"};
  if (PollerHandle::is_any_current()) return {Errc::would_deadlock, "drain() blocks, so a callback cannot call it"};
  return core_->drain(listener_, timeout);
}

std::vector<MethodStats> Server::stats() const { return core_->dispatcher().methods.stats(); }

}  // namespace cqpoll::rpc
