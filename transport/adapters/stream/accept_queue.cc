#include "transport/adapters/stream/accept_queue.h"

#include <optional>
#include <utility>

#include "transport/adapters/stream/inherited.h"

namespace cqpoll::detail {

std::shared_ptr<AcceptQueue> AcceptQueue::listen(const Transport& transport, std::string_view address,
                                                 ListenOptions options) {
  auto queue = make_uninherited<AcceptQueue>();
  options.screen = [queue, screen = std::move(options.screen)](const std::string& peer,
                                                               std::string_view data) -> std::optional<std::string> {
    if (queue->is_full()) return "too many connections wait to be accepted";
    return screen ? screen(peer, data) : std::nullopt;
  };
  options.on_close = [queue, on_close = std::move(options.on_close)] {
    queue->close(queue->lock());
    if (on_close) on_close();
  };
  const auto on_accept = [queue](Connection& peer) { return queue->on_accept(peer); };
  Listener listener = transport.listen(address, on_accept, std::move(options));
  queue->address_ = listener.address();
  // on_close may be running, so the lock is needed. If on_close has run already, the owner's close() frees the
  // listener.
  const Lock held = queue->lock();
  queue->listener_ = std::move(listener);
  return queue;
}

bool AcceptQueue::is_full() {
  const Lock held = lock();
  return waiting_.size() >= kMaxWaiting;
}

Handlers AcceptQueue::on_accept(const Connection& connection) {
  const auto pipe = make_uninherited<Pipe>();
  Handlers handlers = pipe->handlers();
  pipe->on_open(connection);
  Lock held = lock();
  if (is_closed_) {
    connection.abort();
  } else {
    waiting_.push(std::shared_ptr(pipe));
    notify_change(std::move(held));
  }
  return handlers;
}

std::shared_ptr<Pipe> AcceptQueue::take() {
  if (waiting_.empty()) return nullptr;
  std::shared_ptr<Pipe> pipe = std::move(waiting_.front());
  waiting_.pop();
  return pipe;
}

void AcceptQueue::close(Lock lock) {
  is_closed_ = true;
  // Destroying the listener waits for hooks that take the lock, so the listener must outlive the lock.
  const Listener listener = std::move(listener_);
  Fifo<std::shared_ptr<Pipe>> unaccepted = std::move(waiting_);
  notify_change(std::move(lock));
  while (!unaccepted.empty()) {
    Pipe& pipe = *unaccepted.front();
    Lock held = pipe.lock();
    pipe.abort();  // a graceful close would tell the peer that somebody has taken its messages
    pipe.close(std::move(held));
    unaccepted.pop();
  }
}

}  // namespace cqpoll::detail
