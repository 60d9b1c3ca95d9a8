#include "transport/backends/tcp/tcp_link.h"

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>

#include "runtime/out_of_memory.h"
#include "transport/wire/packet.h"

namespace cqpoll::detail {
namespace {

Error peer_lost(int error) noexcept {
  return make_error(
      [&] { return Error(Errc::peer_lost, std::generic_category().message(error) + "; the peer died or aborted"); });
}

Error error_with(Errc code, const char* line) noexcept {
  return make_error([&] { return Error(code, line); });
}

// send() is cheaper than sendmsg() where one piece is all there is.
ssize_t send_pieces(int socket, std::span<iovec> pieces) {
  if (pieces.size() == 1) return ::send(socket, pieces[0].iov_base, pieces[0].iov_len, MSG_NOSIGNAL);
  const msghdr message{.msg_iov = pieces.data(), .msg_iovlen = pieces.size()};
  return ::sendmsg(socket, &message, MSG_NOSIGNAL);
}

}  // namespace

TcpLink::TcpLink(std::shared_ptr<TcpPoller> poller, std::size_t sq_size, Records records)
    : poller_(std::move(poller)),
      send_depth_(static_cast<std::uint32_t>(std::min<std::size_t>(sq_size, 32))),
      records_(records) {}

void TcpLink::connect(const LinkPeer& peer) {
  if (peer.bytes_read.size() > kLargestBlock) throw Error(Errc::invalid_option, "bytes_read is longer than 1 MiB");
  if (!peer.bytes_read.empty()) {
    input_.reset(allocate_block(peer.bytes_read.size()));
    input_end_ = peer.bytes_read.copy(reinterpret_cast<char*>(input_->data), peer.bytes_read.size());
  }
  make_nonblocking(peer.socket.get());
  socket_ = std::move(peer.socket);
  const int on = 1;
  ::setsockopt(socket_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
}

LinkLimits TcpLink::limits() const {
  return {.max_inline = kMaxInline,
          .max_sges = Packet::kMaxSges,
          .send_depth = send_depth_,
          .packet_bytes = kMaxRecordBytes - sizeof(Length)};
}

void TcpLink::attach(void* context) {
  context_ = context;
  if (const int error = poller_->watch(EPOLL_CTL_ADD, socket_.get(), EPOLLIN, *this)) {
    fail(make_error([&] { return system_failure("cannot watch the socket", error); }));
  }
  if (input_) schedule();
}

void TcpLink::detach() noexcept {
  poller_->watch(EPOLL_CTL_DEL, socket_.get(), 0, *this);
  if (is_scheduled_) poller_->unschedule(*this);
  is_scheduled_ = false;
  // The peer learns of the end at once. Closing takes the process lock, so that is left to the link's destruction.
  ::shutdown(socket_.get(), SHUT_RDWR);
}

bool TcpLink::has_unacknowledged_bytes() const noexcept {
  int bytes = 0;
  return ::ioctl(socket_.get(), SIOCOUTQ, &bytes) == 0 && bytes != 0;
}

void TcpLink::set_watched(bool is_watched) noexcept {
  const std::uint32_t input = is_input_held_ ? EPOLLRDHUP : EPOLLIN;
  const std::uint32_t events = unsent_.empty() ? input : input | EPOLLOUT;
  poller_->watch(EPOLL_CTL_MOD, socket_.get(), is_watched ? events : 0, *this);
}

void TcpLink::hold_input(bool is_held) noexcept {
  if (std::exchange(is_input_held_, is_held) != is_held) set_watched(true);
}

void TcpLink::schedule() {
  if (is_scheduled_) return;
  is_scheduled_ = true;
  poller_->schedule(*this);
}

void TcpLink::fail(const Error& error) {
  if (!failure_) failure_ = error;
  if (state_ == State::running) state_ = State::has_unreported_failure;
  schedule();
}

void TcpLink::end_input(const Error& error) {
  input_state_ = Input::ended;
  left_to_drain_ = 0;
  fail(error);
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
    if (records_ == Records::have_lengths) pieces[count++] = {length, sizeof(Length)};
    for (const Sge& sge : std::span(packet.sges.data(), packet.sge_count)) {
      pieces[count++] = {const_cast<std::byte*>(sge.data), sge.length};
      *length += sge.length;
    }
    ++length;
    if (packet.signal) signalled_ = packet.number;
  }
  return write({pieces.data(), count});
}

bool TcpLink::post_inline(const InlinePacket& packet) noexcept {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): filled here
  std::array<std::byte, sizeof(Length) + kMaxInline> record;
  store(record.data(), static_cast<Length>(packet.head.size() + packet.body.size()));
  std::byte* end = std::ranges::copy(packet.head, &record[sizeof(Length)]).out;
  end = std::ranges::copy(packet.body, end).out;
  if (packet.signal) signalled_ = packet.number;
  iovec whole{record.data(), static_cast<std::size_t>(end - record.data())};
  return write({&whole, 1});
}

// Whatever the socket does not take is copied to `unsent_`, so the caller's bytes are not needed afterwards.
bool TcpLink::write(std::span<iovec> pieces) noexcept try {
  const bool had_unsent = !unsent_.empty();
  const ssize_t result = had_unsent ? 0 : send_pieces(socket_.get(), pieces);
  if (result < 0 && errno != EAGAIN) {
    fail(peer_lost(errno));
    return false;
  }
  auto written = static_cast<std::size_t>(std::max<ssize_t>(result, 0));
  for (const iovec& piece : pieces) {
    const std::size_t skipped = std::min(written, piece.iov_len);
    written -= skipped;
    if (skipped != piece.iov_len) {
      unsent_.append(static_cast<const char*>(piece.iov_base) + skipped, piece.iov_len - skipped);
    }
  }
  if (!had_unsent && !unsent_.empty()) set_watched(true);
  if (unsent_.empty() && signalled_) schedule();
  return true;
} catch (const std::bad_alloc&) {
  failure_ = out_of_memory();
  return false;
}

void TcpLink::write_unsent() {
  const ssize_t result = ::send(socket_.get(), &unsent_[unsent_start_], unsent_.size() - unsent_start_, MSG_NOSIGNAL);
  if (result < 0) {
    if (errno != EAGAIN) fail(peer_lost(errno));
    return;
  }
  unsent_start_ += static_cast<std::size_t>(result);
  if (unsent_start_ != unsent_.size()) return;
  std::string().swap(unsent_);
  unsent_start_ = 0;
  set_watched(true);
}

void TcpLink::on_ready(std::uint32_t epoll_events) noexcept {
  if ((epoll_events & EPOLLOUT) != 0 && !unsent_.empty()) write_unsent();
  // Once the peer has hung up, no more can come than the socket holds, so even a held input is read.
  const std::uint32_t ignored = is_input_held_ ? EPOLLOUT | EPOLLIN : EPOLLOUT;
  const bool is_readable = (epoll_events & ~ignored) != 0;
  if (is_readable && input_state_ == Input::idle) input_state_ = Input::readable;
  schedule();
}

// The link still reports the packets that have arrived by now, but does not wait for more.
void TcpLink::begin_drain() noexcept {
  if (state_ == State::draining) return;
  state_ = State::draining;
  int unread = 0;
  if (input_state_ != Input::ended && ::ioctl(socket_.get(), FIONREAD, &unread) == 0) {
    left_to_drain_ = static_cast<std::size_t>(unread);
  }
  schedule();
}

bool TcpLink::wants_to_read() {
  if (has_whole_record()) return false;
  return state_ == State::draining ? left_to_drain_ != 0 : input_state_ == Input::readable;
}

void TcpLink::read() {
  input_state_ = Input::idle;
  if (!input_ || input_->capacity - input_start_ < kMaxRecordBytes) {
    BlockRef fresh(allocate_block(2 * kMaxRecordBytes));
    if (input_) std::copy(input_->data + input_start_, input_->data + input_end_, fresh->data);
    input_ = std::move(fresh);
    input_end_ -= input_start_;
    input_start_ = 0;
  }
  const ssize_t result = ::recv(socket_.get(), input_->data + input_end_, input_->capacity - input_end_, 0);
  if (result > 0) {
    input_end_ += static_cast<std::size_t>(result);
    left_to_drain_ -= std::min(left_to_drain_, static_cast<std::size_t>(result));
  } else if (result == 0) {
    end_input(error_with(Errc::peer_lost, "the peer ended without closing the connection: it died or aborted"));
  } else if (errno == EAGAIN) {
    left_to_drain_ = 0;
  } else {
    end_input(peer_lost(errno));
  }
}

// A length above the limit fails the link.
bool TcpLink::has_whole_record() {
  if (records_ == Records::are_bare) return input_end_ != input_start_;
  if (input_end_ - input_start_ < sizeof(Length)) return false;
  const std::size_t bytes = sizeof(Length) + load<Length>(input_->data + input_start_);
  if (bytes <= kMaxRecordBytes) return bytes <= input_end_ - input_start_;
  input_start_ = input_end_;
  end_input(error_with(Errc::protocol_error, "the peer sent a packet longer than 65532 bytes"));
  return false;
}

// A short packet is copied out, so that a few bytes do not keep a whole block.
LinkEvent TcpLink::take_record() {
  auto length = static_cast<Length>(input_end_ - input_start_);
  if (records_ == Records::have_lengths) {
    length = load<Length>(input_->data + input_start_);
    input_start_ += sizeof(Length);
  }
  std::byte* const packet = input_->data + input_start_;
  input_start_ += length;
  Block* block = length >= kMaxRecordBytes / 4 && input_->is_pooled() ? input_.get() : nullptr;
  return {LinkEvent::Kind::received, length, context_, packet, block};
}

std::size_t TcpLink::report(std::span<LinkEvent> events) noexcept {
  try {
    if (wants_to_read()) read();
  } catch (const std::bad_alloc&) {
    end_input(out_of_memory());
  }

  std::size_t count = 0;
  if (signalled_ && unsent_.empty()) {
    events[count++] = {LinkEvent::Kind::sent, *signalled_, context_};
    signalled_.reset();
  }
  while (count < events.size() && has_whole_record()) events[count++] = take_record();
  if (input_ && input_start_ == input_end_) {
    if (count != 0) poller_->keep_until_replenished(std::move(input_));
    input_.reset();
    input_start_ = input_end_ = 0;
  }

  // The link has counted as scheduled until here, so that a failure above did not schedule it a second time.
  is_scheduled_ = count == events.size() || left_to_drain_ != 0;
  if (is_scheduled_) {
    poller_->schedule(*this);
  } else if (state_ == State::draining) {
    events[count++] = {LinkEvent::Kind::drained, 0, context_};
  } else if (state_ == State::has_unreported_failure) {
    events[count++] = {LinkEvent::Kind::failed, 0, context_};
    state_ = State::running;
  }
  return count;
}

}  // namespace cqpoll::detail
