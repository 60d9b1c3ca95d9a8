#include "transport/adapters/stream/accept_queue.h"

#include <optional>
#include <utility>

namespace cqpoll::detail {

std::shared_ptr<AcceptQueue> AcceptQueue::listen(const Transport& transport, std::string_view address,
                                                 ListenOptions options) {
  auto queue = std::make_shared<AcceptQueue>(transport);
  options.screen = [queue, screen = std::move(options.screen)](const std::string& peer,
                                                               std::string_view data) -> std::optional<std::string> {
    if (queue->is_full()) return "too many connections wait to be accepted";
    return screen ? screen(peer, data) : std::nullopt;
  };
  queue->listener_ = transport.listen(
      address, [queue](Connection& peer) { return queue->on_accept(peer); }, std::move(options));
  queue->address_ = queue->listener_.address();
  queue->watch();
  return queue;
}

// A listener does not report that it has ended, so the queue polls. The check runs when the timer's action is
// destroyed, which also happens when the runtime stops.
void AcceptQueue::watch() {
  std::shared_ptr<void> look(nullptr, [weak = weak_from_this()](void*) {
    const std::shared_ptr<AcceptQueue> self = weak.lock();
    if (!self) return;
    Lock held = self->lock();
    if (!self->listener_.is_open()) return self->close(std::move(held));
    held.unlock();
    self->watch();
  });
  transport_.call_after(std::chrono::milliseconds(250), [look = std::move(look)] {});
}

bool AcceptQueue::is_full() {
  const Lock held = lock();
  return waiting_.size() >= kMaxWaiting;
}

Handlers AcceptQueue::on_accept(const Connection& connection) {
  const auto pipe = std::make_shared<Pipe>();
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
    pipe.close(pipe.lock());
    unaccepted.pop();
  }
}

}  // namespace cqpoll::detail
