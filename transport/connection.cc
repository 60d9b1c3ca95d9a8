#include "cqpoll/connection.h"

#include <utility>

#include "transport/endpoint.h"

namespace cqpoll {

Connection::Connection(const Connection& other) noexcept : endpoint_(other.endpoint_) {
  if (endpoint_ == nullptr) return;
  share_ = endpoint_->weak_from_this().lock();
  endpoint_->add_handle();
}

// The one that a handler is lent has no share to give away, so moving from it copies.
Connection::Connection(Connection&& other) noexcept {
  if (!other.share_ && other.endpoint_ != nullptr) {
    *this = std::as_const(other);
    return;
  }
  endpoint_ = std::exchange(other.endpoint_, nullptr);
  share_ = std::move(other.share_);
}

Connection& Connection::operator=(Connection other) noexcept {
  std::swap(endpoint_, other.endpoint_);
  std::swap(share_, other.share_);
  return *this;
}

std::shared_ptr<detail::Resource> resource_of(const Connection& handle) {
  return handle.endpoint_ != nullptr ? handle.endpoint_->weak_from_this().lock() : nullptr;
}

void Connection::let_go() noexcept { endpoint_->drop_handle(); }

std::error_code Connection::send(Message&& message) const {
  return endpoint_ != nullptr ? endpoint_->send(std::move(message)) : Errc::closed;
}

void Connection::close() const {
  if (endpoint_ != nullptr) endpoint_->close();
}

void Connection::abort() const {
  if (endpoint_ != nullptr) endpoint_->abort();
}

bool Connection::is_open() const noexcept { return endpoint_ != nullptr && endpoint_->is_open(); }

std::string Connection::peer_address() const { return endpoint_ != nullptr ? endpoint_->peer_address() : ""; }

PollerHandle Connection::poller() const { return endpoint_ != nullptr ? endpoint_->poller() : PollerHandle(); }

}  // namespace cqpoll
