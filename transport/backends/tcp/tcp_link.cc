#include "transport/backends/tcp/tcp_link.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>

#include "transport/wire/packet.h"

namespace cqpoll::detail {
namespace {

Error lost(int error) {
  return {Errc::peer_lost, std::generic_category().message(error) + "; the peer died or aborted"};
}

}  // namespace

TcpLink::TcpLink(std::shared_ptr<TcpQueue> queue, UninheritedFd socket, const TransportOptions& options)
    : queue_(std::move(queue)),
      socket_(std::move(socket)),
      send_depth_(static_cast<std::uint32_t>(std::min<std::size_t>(options.sq_size, 32))) {
  const int on = 1;
  ::setsockopt(socket_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
}

LinkLimits TcpLink::limits() const {
  return {.max_inline = kMaxInline,
          .max_sges = Packet::kMaxSges,
          .send_depth = send_depth_,
          .packet_bytes = kRecordBytes - sizeof(Length)};
}

void TcpLink::attach(Endpoint& owner) {
  owner_ = &owner;
  if (const int error = queue_->watch(EPOLL_CTL_ADD, socket_.get(), EPOLLIN, *this))
    fail(system_failure("cannot watch the socket", error));
}

void TcpLink::detach() noexcept {
  queue_->watch(EPOLL_CTL_DEL, socket_.get(), 0, *this);
  if (std::exchange(is_scheduled_, false)) queue_->unschedule(*this);
  socket_ = {};
}

void TcpLink::set_watched(bool is_watched) noexcept {
  const std::uint32_t events = unsent_.empty() ? EPOLLIN : EPOLLIN | EPOLLOUT;
  queue_->watch(EPOLL_CTL_MOD, socket_.get(), is_watched ? events : 0, *this);
}

void TcpLink::schedule() {
  if (!std::exchange(is_scheduled_, true)) queue_->schedule(*this);
}

void TcpLink::fail(const Error& error) {
  if (!failure_) failure_ = error;
  failure_is_news_ = true;
  schedule();
}

bool TcpLink::post(std::span<const Packet> packets) noexcept {
  // NOLINTBEGIN(cppcoreguidelines-pro-type-member-init): filled as far as they are used
  std::array<Length, Packet::kMaxBatch> lengths;
  std::array<iovec, Packet::kMaxBatch*(Packet::kMaxSges + 1)> pieces;
  // NOLINTEND(cppcoreguidelines-pro-type-member-init)
  std::size_t count = 0;
  Length* length = lengths.data();
  for (const Packet& packet : packets) {
    *length = 0;
    pieces[count++] = {length, sizeof(Length)};
    for (const Sge& segment : std::span(packet.sges.data(), packet.sge_count)) {
      pieces[count++] = {const_cast<std::byte*>(segment.data), segment.length};
      *length += segment.length;
    }
    ++length;
    if (packet.signal) signalled_ = packet.number;
  }

  return write({pieces.data(), count});
}

bool TcpLink::write(std::span<iovec> pieces) noexcept try {
  const msghdr message{.msg_iov = pieces.data(), .msg_iovlen = pieces.size()};
  const bool was_clear = unsent_.empty();
  const ssize_t result = !was_clear ? 0
                         : pieces.size() == 1
                             ? ::send(socket_.get(), pieces[0].iov_base, pieces[0].iov_len, MSG_NOSIGNAL)
                             : ::sendmsg(socket_.get(), &message, MSG_NOSIGNAL);
  if (result < 0 && errno != EAGAIN) {
    fail(lost(errno));
    return false;
  }
  auto written = static_cast<std::size_t>(std::max<ssize_t>(result, 0));
  for (const iovec& piece : pieces) {
    const std::size_t skipped = std::min(written, piece.iov_len);
    written -= skipped;
    if (skipped != piece.iov_len)
      unsent_.append(static_cast<const char*>(piece.iov_base) + skipped, piece.iov_len - skipped);
  }
  if (was_clear && !unsent_.empty()) set_watched(true);
  if (unsent_.empty() && signalled_) schedule();
  return true;
} catch (const std::bad_alloc&) {
  failure_ = system_failure("cannot queue a packet", ENOMEM);
  return false;
}

bool TcpLink::post_inline(const InlinePacket& packet) noexcept {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): filled here
  std::array<std::byte, sizeof(Length) + kMaxInline> record;
  store(record.data(), static_cast<Length>(packet.head.size() + packet.body.size()));
  std::byte* end = std::ranges::copy(packet.body, std::ranges::copy(packet.head, &record[sizeof(Length)]).out).out;
  if (packet.signal) signalled_ = packet.number;
  iovec whole{record.data(), static_cast<std::size_t>(end - record.data())};
  return write({&whole, 1});
}

void TcpLink::write_unsent() {
  const ssize_t result = ::send(socket_.get(), &unsent_[unsent_start_], unsent_.size() - unsent_start_, MSG_NOSIGNAL);
  if (result < 0) return errno != EAGAIN ? fail(lost(errno)) : void();
  unsent_start_ += static_cast<std::size_t>(result);
  if (unsent_start_ != unsent_.size()) return;
  std::string().swap(unsent_);
  unsent_start_ = 0;
  set_watched(true);
}

void TcpLink::on_ready(std::uint32_t epoll_events) noexcept {
  if ((epoll_events & EPOLLOUT) != 0 && !unsent_.empty()) write_unsent();
  is_readable_ = is_readable_ || (epoll_events & ~std::uint32_t{EPOLLOUT}) != 0;
  schedule();
}

// What has arrived by now is still reported, and no more.
void TcpLink::begin_drain() noexcept {
  int unread = 0;
  if (std::exchange(is_shut_down_, true)) return;
  if (!input_has_ended_ && ::ioctl(socket_.get(), FIONREAD, &unread) == 0)
    unread_at_shut_down_ = static_cast<std::size_t>(unread);
  schedule();
}

void TcpLink::read() {
  is_readable_ = false;
  if (!input_ || input_->capacity - input_start_ < kRecordBytes) {
    BlockRef fresh(allocate_block(2 * kRecordBytes));
    if (input_) std::copy(input_->data + input_start_, input_->data + input_end_, fresh->data);
    input_ = std::move(fresh);
    input_end_ -= std::exchange(input_start_, 0);
  }
  const ssize_t result = ::recv(socket_.get(), input_->data + input_end_, input_->capacity - input_end_, 0);
  const int error = errno;
  const auto count = static_cast<std::size_t>(std::max<ssize_t>(result, 0));
  input_end_ += count;
  unread_at_shut_down_ -= count != 0 ? std::min(unread_at_shut_down_, count) : unread_at_shut_down_;
  if (result > 0 || (result < 0 && error == EAGAIN)) return;
  input_has_ended_ = true;
  fail(result < 0 ? lost(error)
                  : Error(Errc::peer_lost, "the peer ended without closing the connection: it died or aborted"));
}

bool TcpLink::has_whole_record() {
  if (input_end_ - input_start_ < sizeof(Length)) return false;
  const std::size_t bytes = sizeof(Length) + load<Length>(input_->data + input_start_);
  if (bytes <= kRecordBytes) return bytes <= input_end_ - input_start_;
  input_start_ = input_end_;
  input_has_ended_ = true;
  unread_at_shut_down_ = 0;
  fail(Error(Errc::protocol_error, "the peer sent a packet longer than 65532 bytes"));
  return false;
}

std::size_t TcpLink::report(std::span<LinkEvent> events) noexcept {
  try {
    if (!has_whole_record() && !input_has_ended_ && (is_shut_down_ ? unread_at_shut_down_ != 0 : is_readable_)) read();
  } catch (const std::bad_alloc&) {
    input_has_ended_ = true;
    unread_at_shut_down_ = 0;
    fail(system_failure("cannot receive", ENOMEM));
  }

  std::size_t count = 0;
  if (signalled_ && unsent_.empty()) {
    events[count++] = {LinkEvent::Kind::sent, *signalled_, owner_, nullptr, nullptr};
    signalled_.reset();
  }
  while (count < events.size() && has_whole_record()) {
    const auto length = load<Length>(input_->data + input_start_);
    // A short message is not to hold on to a whole block.
    Block* keepable = length >= kRecordBytes / 4 && input_->is_pooled() ? input_.get() : nullptr;
    events[count++] = {LinkEvent::Kind::received, length, owner_, input_->data + input_start_ + sizeof(Length),
                       keepable};
    input_start_ += sizeof(Length) + length;
  }
  if (input_ && input_start_ == input_end_) {
    queue_->keep_until_replenished(std::move(input_));
    input_start_ = input_end_ = 0;
  }

  // It has counted as scheduled until here.
  is_scheduled_ = count == events.size() || unread_at_shut_down_ != 0;
  if (is_scheduled_) {
    queue_->schedule(*this);
  } else if (is_shut_down_ || std::exchange(failure_is_news_, false)) {
    events[count++] = {is_shut_down_ ? LinkEvent::Kind::drained : LinkEvent::Kind::failed, 0, owner_, nullptr, nullptr};
  }
  return count;
}

}  // namespace cqpoll::detail
