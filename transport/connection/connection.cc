#include "cqpoll/connection.h"

#include <utility>

#include "transport/connection/endpoint.h"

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

std::error_code Connection::read(std::string_view key, std::uint64_t offset, const Memory& memory,
                                 std::span<std::byte> bytes, Done done) const {
  return operate(Access::read, key, offset, memory, bytes, std::move(done));
}

std::error_code Connection::write(std::string_view key, std::uint64_t offset, const Memory& memory,
                                  std::span<const std::byte> bytes, Done done) const {
  return operate(Access::write, key, offset, memory, bytes, std::move(done));
}

std::error_code Connection::operate(Access access, std::string_view key, std::uint64_t offset, const Memory& memory,
                                    std::span<const std::byte> bytes, Done done) const {
  if (endpoint_ == nullptr) return Errc::closed;
  std::optional<detail::RemoteKey> remote = detail::RemoteKey::parse(key);
  auto registered = memory.lease_ ? memory.lease_->get() : nullptr;
  if (!remote || !registered || !registered->contains(bytes) || !done) return Errc::invalid_option;
  if (!remote->allows(access, offset, bytes.size())) return Errc::access_denied;
  const std::span writable(const_cast<std::byte*>(bytes.data()), bytes.size());  // registered memory always is
  return endpoint_->operate(
      {access == Access::read, std::move(*remote), offset, std::move(registered), writable, std::move(done)});
}

void Connection::cancel_waiting(std::function<void(std::size_t)> done) const {
  if (endpoint_ != nullptr) endpoint_->cancel_waiting(std::move(done));
}

void Connection::pause() const {
  if (endpoint_ != nullptr) endpoint_->set_paused(true);
}

void Connection::resume() const {
  if (endpoint_ != nullptr) endpoint_->set_paused(false);
}

ConnectionInfo Connection::info() const { return endpoint_ != nullptr ? endpoint_->info() : ConnectionInfo(); }

ConnectionStats Connection::stats() const { return endpoint_ != nullptr ? endpoint_->stats() : ConnectionStats(); }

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
