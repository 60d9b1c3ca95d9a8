#include "cqpoll/thrift.h"
#include "transport/adapters/stream/backlog.h"

namespace cqpoll::thrift {

using Failure = apache::thrift::transport::TTransportException;

ServerSocket::ServerSocket(const Transport& transport, std::string address, ListenOptions options)
    : transport_(transport), address_(std::move(address)), options_(std::move(options)) {}

ServerSocket::~ServerSocket() { ServerSocket::close(); }

std::shared_ptr<detail::Backlog> ServerSocket::backlog() const {
  const std::lock_guard lock(mutex_);
  return backlog_;
}

void ServerSocket::listen() try {
  const std::lock_guard lock(mutex_);
  if (backlog_) return;
  backlog_ = detail::Backlog::listen(transport_, address_, options_);
  are_children_interrupted_ = std::make_shared<std::atomic<bool>>(false);
} catch (const Error& error) {
  throw Failure(Failure::NOT_OPEN, error.what());
}

std::string ServerSocket::address() const {
  const auto listening = backlog();
  return listening ? listening->address() : address_;
}

std::shared_ptr<apache::thrift::transport::TTransport> ServerSocket::acceptImpl() {
  const auto listening = backlog();
  if (!listening) throw Failure(Failure::NOT_OPEN, "the server socket is not listening");
  std::shared_ptr<detail::Pipe> pipe;
  detail::Monitor::Lock waiting = listening->lock();
  listening->wait(
      waiting, [&] { return is_interrupted_.exchange(false) || listening->is_closed() || (pipe = listening->take()); });
  waiting.unlock();
  if (!pipe) throw Failure(Failure::INTERRUPTED, "the server is stopping");

  auto socket = std::make_shared<Socket>(transport_, pipe->peer_address());
  socket->pipe_ = pipe;
  const std::lock_guard lock(mutex_);
  socket->is_interrupted_ = are_children_interrupted_;
  if (children_.size() == children_.capacity())
    std::erase_if(children_, [](const auto& child) { return child.expired(); });
  children_.emplace_back(pipe);
  return socket;
}

void ServerSocket::interrupt() {
  is_interrupted_.store(true);
  if (const auto listening = backlog()) listening->announce_change(listening->lock());
}

void ServerSocket::interruptChildren() {
  const std::lock_guard lock(mutex_);
  if (are_children_interrupted_) are_children_interrupted_->store(true);
  for (const auto& child : std::exchange(children_, {})) {
    if (const auto pipe = child.lock()) pipe->announce_change(pipe->lock());
  }
}

void ServerSocket::close() {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<detail::Backlog> listening = std::move(backlog_);
  lock.unlock();
  if (listening) listening->close(listening->lock());
  is_interrupted_.store(false);
}

}  // namespace cqpoll::thrift
