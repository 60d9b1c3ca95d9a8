// The user's handle to an Endpoint. Any thread may call it, so whatever changes the endpoint's state is posted.
#include "cqpoll/connection.h"

#include <utility>

#include "transport/connection/endpoint.h"

namespace cqpoll {

using detail::Endpoint;

namespace {

// On the endpoint's own poller the pause takes effect at once, so that the rest of the packet is held back too.
void set_paused(Endpoint* endpoint, bool is_paused) {
  if (endpoint == nullptr) return;
  if (endpoint->poller().is_current()) {
    endpoint->set_paused(is_paused);
  } else {
    endpoint->post([is_paused](Endpoint& self) { self.set_paused(is_paused); });
  }
}

}  // namespace

Connection::Connection(const Connection& other) noexcept : endpoint_(other.endpoint_) {
  if (endpoint_ == nullptr) return;
  share_ = std::static_pointer_cast<Endpoint>(endpoint_->weak_from_this().lock());
  endpoint_->handlers().add_handle();
}

// The handle that a handler borrows has no share to give away, so moving from that handle copies it.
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
  return handle.endpoint_ != nullptr ? handle.endpoint_->share() : nullptr;
}

void Connection::drop_handle() noexcept {
  if (endpoint_->handlers().drop_handle()) endpoint_->release({});
}

std::error_code Connection::send(Message&& message) const {
  return endpoint_ != nullptr ? endpoint_->sender().send(std::move(message)) : Errc::closed;
}

std::error_code Connection::send_beyond_limit(Message&& message) const {
  return endpoint_ != nullptr ? endpoint_->sender().send_beyond_limit(std::move(message)) : Errc::closed;
}

std::error_code Connection::send_on(unsigned stream, Message&& message) const {
  return endpoint_ != nullptr ? endpoint_->sender().send_on(stream, std::move(message)) : Errc::closed;
}

unsigned Connection::stream_of_message() const noexcept {
  return endpoint_ != nullptr && endpoint_->poller().is_current() ? endpoint_->stream_of_message() : 0;
}

std::size_t Connection::queued_bytes() const noexcept {
  return endpoint_ != nullptr ? endpoint_->record().queued_bytes() : 0;
}

void Connection::limit_send_queue(std::size_t bytes) const noexcept {
  if (endpoint_ != nullptr) endpoint_->sender().gate().lower_queue_limit(bytes);
}

std::span<std::byte> Connection::extend(Message& message, std::size_t wanted) const {
  return endpoint_ != nullptr ? endpoint_->sender().extend(message, wanted) : message.extend(wanted);
}

std::error_code Connection::read(std::string_view key, std::uint64_t offset, const Memory& memory,
                                 std::span<std::byte> bytes, Done done) const {
  return start_operation(Access::read, key, offset, memory, bytes, std::move(done));
}

std::error_code Connection::write(std::string_view key, std::uint64_t offset, const Memory& memory,
                                  std::span<const std::byte> bytes, Done done) const {
  return start_operation(Access::write, key, offset, memory, bytes, std::move(done));
}

std::error_code Connection::start_operation(Access access, std::string_view key, std::uint64_t offset,
                                            const Memory& memory, std::span<const std::byte> bytes, Done done) const {
  if (endpoint_ == nullptr) return Errc::closed;
  std::optional<detail::RemoteKey> remote = detail::RemoteKey::parse(key);
  auto registered = memory.core_ ? memory.core_->get() : nullptr;
  if (!remote || !registered || !done || endpoint_->is_unframed()) return Errc::invalid_option;
  if (registered->is_on_gpu() || remote->is_on_gpu()) return Errc::needs_device;
  if (!registered->contains(bytes)) return Errc::invalid_option;
  if (!remote->allows(access, offset, bytes.size())) return Errc::access_denied;
  // Only a read writes to the bytes, and read() was given them as writable.
  const std::span writable(const_cast<std::byte*>(bytes.data()), bytes.size());
  return endpoint_->sender().start_operation(
      {access == Access::read, std::move(*remote), offset, std::move(registered), writable, std::move(done)});
}

std::error_code Connection::read_batch(std::string_view key, const Memory& memory, Batch&& batch, Done done) const {
  return start_batch(Access::read, key, memory, std::move(batch), std::move(done));
}

std::error_code Connection::write_batch(std::string_view key, const Memory& memory, Batch&& batch, Done done) const {
  return start_batch(Access::write, key, memory, std::move(batch), std::move(done));
}

std::error_code Connection::start_batch(Access access, std::string_view key, const Memory& memory, Batch&& batch,
                                        Done done) const {
  if (endpoint_ == nullptr) return Errc::closed;
  std::optional<detail::RemoteKey> remote = detail::RemoteKey::parse(key);
  auto registered = memory.core_ ? memory.core_->get() : nullptr;
  const PieceList& pieces = batch.pieces;
  if (!remote || !registered || !done || endpoint_->is_unframed() || batch.notice_stream >= kStreams ||
      pieces.sums_.local_end > registered->bytes().size() || pieces.sums_.bytes == UINT64_MAX) {
    return Errc::invalid_option;
  }
  if (!remote->allows(access, 0, pieces.sums_.remote_end) || pieces.sums_.remote_end == UINT64_MAX)
    return Errc::access_denied;
  return endpoint_->start_batch({access == Access::read, std::move(*remote), std::move(registered), pieces.sums_.bytes},
                                std::move(batch), std::move(done));
}

void Connection::cancel_waiting(std::function<void(std::size_t)> done) const {
  if (endpoint_ == nullptr) return;
  endpoint_->post([done = std::move(done)](Endpoint& self) {
    const std::size_t dropped = self.cancel_waiting();
    if (done) done(dropped);
  });
  endpoint_->sender().end_bundle();
}

void Connection::pause() const { set_paused(endpoint_, true); }

void Connection::resume() const { set_paused(endpoint_, false); }

void Connection::close() const {
  if (endpoint_ == nullptr) return;
  const bool was_open = endpoint_->sender().gate().close();
  if (was_open) endpoint_->request(detail::Request::close);
}

// A handler that aborts gets no further message, although the connection fails only in a later task.
void Connection::abort() const {
  if (endpoint_ == nullptr) return;
  endpoint_->sender().gate().close();
  if (endpoint_->poller().is_current()) endpoint_->discard_input_for_abort();
  endpoint_->request(detail::Request::abort);
}

bool Connection::is_open() const noexcept {
  return endpoint_ != nullptr && endpoint_->sender().gate().is_open() &&
         endpoint_->poller().state() != RunState::stopped;
}

std::string Connection::peer_address() const { return endpoint_ != nullptr ? endpoint_->record().peer_address() : ""; }

ConnectionInfo Connection::info() const { return endpoint_ != nullptr ? endpoint_->record().info() : ConnectionInfo(); }

ConnectionStats Connection::stats() const {
  return endpoint_ != nullptr ? endpoint_->record().stats() : ConnectionStats();
}

PollerHandle Connection::poller() const { return endpoint_ != nullptr ? endpoint_->poller() : PollerHandle(); }

}  // namespace cqpoll
