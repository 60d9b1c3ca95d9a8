#include "transport/adapters/stream/backlog.h"

namespace cqpoll::detail {

std::shared_ptr<Backlog> Backlog::listen(const Transport& transport, std::string_view address, ListenOptions options) {
  auto backlog = std::make_shared<Backlog>(transport);
  options.screen = [backlog, screen = std::move(options.screen)](const std::string& peer,
                                                                 std::string_view data) -> std::optional<std::string> {
    if (backlog->is_full()) return "too many connections wait to be accepted";
    return screen ? screen(peer, data) : std::nullopt;
  };
  // The listener and its hooks own each other until close().
  backlog->listener_ = transport.listen(
      address, [backlog](Connection& peer) { return backlog->admit(peer); }, std::move(options));
  backlog->address_ = backlog->listener_.address();
  backlog->watch();
  return backlog;
}

// A listener tells nobody of its end. This looks when the timer is destroyed, which a stop does too.
void Backlog::watch() {
  std::shared_ptr<void> look(nullptr, [weak = weak_from_this()](void*) {
    const std::shared_ptr<Backlog> self = weak.lock();
    if (!self) return;
    Lock held = self->lock();
    if (!self->listener_.is_open()) return self->close(std::move(held));
    held.unlock();
    self->watch();
  });
  transport_.call_after(std::chrono::milliseconds(250), [look = std::move(look)] {});
}

bool Backlog::is_full() {
  const Lock held = lock();
  return waiting_.size() >= kLongest;
}

Handlers Backlog::admit(const Connection& connection) {
  const auto pipe = std::make_shared<Pipe>();
  Handlers handlers = pipe->handlers();
  pipe->on_open(connection);
  if (Lock held = lock(); !is_closed_) {
    waiting_.push(std::shared_ptr(pipe));
    announce_change(std::move(held));
  } else {
    connection.abort();
  }
  return handlers;
}

std::shared_ptr<Pipe> Backlog::take() {
  if (waiting_.empty()) return nullptr;
  std::shared_ptr<Pipe> pipe = std::move(waiting_.front());
  waiting_.pop();
  return pipe;
}

void Backlog::close(Lock lock) {
  is_closed_ = true;
  const Listener listener = std::move(listener_);
  Ring<std::shared_ptr<Pipe>> unwanted = std::move(waiting_);
  announce_change(std::move(lock));
  for (; !unwanted.empty(); unwanted.pop()) unwanted.front()->close(unwanted.front()->lock());
}

}  // namespace cqpoll::detail
