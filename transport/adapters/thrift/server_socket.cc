#include "cqpoll/thrift.h"
#include "transport/adapters/stream/accept_queue.h"
#include "transport/adapters/stream/weak_pointers.h"

namespace cqpoll::thrift {

using Failure = apache::thrift::transport::TTransportException;

ServerSocket::ServerSocket(const Transport& transport, std::string address, ListenOptions options)
    : transport_(transport), address_(std::move(address)), options_(std::move(options)) {}

ServerSocket::~ServerSocket() { ServerSocket::close(); }

std::shared_ptr<detail::AcceptQueue> ServerSocket::accept_queue() const {
  if (generation_.is_inherited()) return nullptr;
  const std::lock_guard lock(mutex_);
  return accept_queue_;
}

void ServerSocket::listen() try {
  if (generation_.is_inherited()) throw Error(Errc::forked, make_error_code(Errc::forked).message());
  const std::lock_guard lock(mutex_);
  if (accept_queue_) return;
  accept_queue_ = detail::AcceptQueue::listen(transport_, address_, options_);
  are_children_interrupted_ = std::make_shared<std::atomic<bool>>(false);
} catch (const Error& error) {
  throw Failure(Failure::NOT_OPEN, error.what());
}

std::string ServerSocket::address() const {
  const auto queue = accept_queue();
  return queue ? queue->address() : address_;
}

std::shared_ptr<apache::thrift::transport::TTransport> ServerSocket::acceptImpl() {
  const auto queue = accept_queue();
  if (!queue) throw Failure(Failure::NOT_OPEN, "the server socket is not listening");
  std::shared_ptr<detail::Pipe> pipe;
  detail::Monitor::Lock queue_lock = queue->lock();
  queue->wait(queue_lock, [&] {
    // Each interrupt() ends only one accept().
    const bool was_interrupted = is_interrupted_.exchange(false);
    if (was_interrupted || queue->is_closed()) return true;
    pipe = queue->take();
    return pipe != nullptr;
  });
  queue_lock.unlock();
  if (!pipe) throw Failure(Failure::INTERRUPTED, "the server is stopping");

  auto socket = std::make_shared<Socket>(transport_, pipe->peer_address());
  socket->pipe_ = pipe;
  const std::lock_guard lock(mutex_);
  socket->is_interrupted_ = are_children_interrupted_;
  detail::prune_and_append(children_, pipe);
  return socket;
}

void ServerSocket::interrupt() {
  is_interrupted_.store(true);
  if (const auto queue = accept_queue()) queue->notify_change(queue->lock());
}

void ServerSocket::interruptChildren() {
  if (generation_.is_inherited()) return;
  const std::lock_guard lock(mutex_);
  if (are_children_interrupted_) are_children_interrupted_->store(true);
  for (const auto& child : children_) {
    if (const auto pipe = child.lock()) pipe->notify_change(pipe->lock());
  }
  children_.clear();
}

void ServerSocket::close() {
  if (generation_.is_inherited()) return;
  std::unique_lock lock(mutex_);
  const std::shared_ptr<detail::AcceptQueue> queue = std::move(accept_queue_);
  lock.unlock();
  if (queue) queue->close(queue->lock());
  is_interrupted_.store(false);
}

}  // namespace cqpoll::thrift
