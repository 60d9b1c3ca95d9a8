// The life of an endpoint: opening, the ways to end, and who owns it.
#include "transport/endpoint.h"

#include <limits>

#include "runtime/poller_core.h"
#include "transport/acceptor.h"
#include "transport/control_channel.h"
#include "transport/shard.h"
#include "transport/transport_core.h"

namespace cqpoll::detail {
namespace {

// A healthy device drains in microseconds. One that is dead, or never says that a queue's receives have ended, does
// not.
constexpr std::chrono::seconds kDrainTimeout{1};

}  // namespace

Endpoint::Endpoint(std::shared_ptr<TransportCore> core, Shard& shard, std::string peer_address, Handlers handlers,
                   std::shared_ptr<Acceptor> acceptor)
    : core_(std::move(core)),
      shard_(shard),
      poller_(shard.poller()),
      peer_address_(std::move(peer_address)),
      acceptor_(std::move(acceptor)),
      listener_alive_(acceptor_ ? &acceptor_->listener_alive() : nullptr),
      admission_(core_->options().max_message_size, core_->options().send_queue_bytes),
      handlers_(std::move(handlers)),
      receiver_(core_->options()) {}

Endpoint::~Endpoint() = default;

Connection Endpoint::new_handle() {
  Connection handle(*this);
  handle.share_ = shared_from_this();
  add_handle();
  return handle;
}

void Endpoint::drop_handle() {
  if (handles_.fetch_sub(1) == 1 && is_abandoned()) release({});
}

void Endpoint::release(const Hold& hold) {
  constexpr std::int64_t kReleased = std::numeric_limits<std::int64_t>::min();
  handles_.fetch_or(kReleased);
  admission_.close();
  post([](Endpoint& self) { self.close_if_abandoned(); });
  if (PollerCore::wait_or_hold(poller_, hold)) leave_scope();
}

void Endpoint::close_if_abandoned() {
  if (!is_abandoned()) return;
  begin_close();
  const Handlers dropped = std::exchange(handlers_, {});
  leave_scope();
}

void Endpoint::close() {
  if (admission_.close()) post([](Endpoint& self) { self.begin_close(); });
}

void Endpoint::abort() {
  const auto end_now = [](Endpoint& self) {
    self.fail(Error(Errc::aborted, "the connection was aborted by this side"));
  };
  admission_.close();
  if (poller_.is_current()) discarding_ = true;
  post(end_now);
}

void Endpoint::enlist(std::weak_ptr<ControlChannel> channel) {
  channel_ = std::move(channel);
  shard_.add(shared_from_this());
}

void Endpoint::attach(std::shared_ptr<Link> link, const Hello& peer) {
  if (phase_ != Phase::live) return core_->dispose(std::move(link));
  link_ = std::move(link);
  link_->attach(*this);
  sender_.start(core_->options(), peer, link_->limits());
  admission_.limit_message_size(peer.max_message_size);
  // The accepting side's link is ready first, so the connecting side speaks first.
  if (!acceptor_) sender_.greet();
  request_flush();
}

void Endpoint::open() {
  opened_ = true;
  if (acceptor_) {
    sender_.greet();
    Connection lent(*this);
    if (!is_abandoned()) handlers_ = acceptor_->accept(lent);
  }
  call(handlers_.on_open);
  if (is_abandoned()) begin_close();
}

void Endpoint::on_handshake_deadline() {
  if (opened_) return;
  const char* stage = link_ ? " answered over TCP, but nothing arrived through the device; check the GID and the route"
                            : " did not answer the handshake";
  fail(Error(Errc::timed_out, peer_address_ + stage + " (waited " + core_->describe_timeout() + ")"));
}

void Endpoint::begin_close() {
  request_flush();
  if (phase_ != Phase::live || std::exchange(closing_, true)) return;
  admission_.close();
  check_close_progress(progress() - 1);
}

void Endpoint::check_close_progress(std::uint32_t progress_before) {
  if (phase_ != Phase::live) return;
  if (progress() == progress_before) {
    return fail(
        Error(Errc::timed_out, peer_address_ + " was silent for " + core_->describe_timeout() + " while closing"));
  }
  core_->call_later(core_->options().peer_timeout, weak_from_this(),
                    [before = progress()](Endpoint& self) { self.check_close_progress(before); });
}

// The peer may close its link as soon as it has our end-of-stream, before our device hears so. Its goodbye says it too.
bool Endpoint::has_closed_gracefully() const {
  return receiver_.has_ended() && (sender_.has_delivered_end() || (sender_.has_posted_end() && peer_said_goodbye_));
}

// The socket may overtake packets that have arrived but are not polled yet, so the verdict waits for the flush.
void Endpoint::on_hang_up(bool said_goodbye) {
  peer_hung_up_ = phase_ == Phase::live;
  peer_said_goodbye_ = said_goodbye;
  shut_down();
}

void Endpoint::on_link_failure() { shut_down(); }

void Endpoint::fail(const Error& error) {
  if (phase_ >= Phase::closed) return;
  if (!first_error_) first_error_ = error;
  discarding_ = true;
  shut_down();
}

void Endpoint::shut_down() {
  if (phase_ != Phase::live) return;
  phase_ = Phase::flushing;
  admission_.close();
  if (!link_) return on_drained();
  link_->shut_down();
  core_->call_later(kDrainTimeout, weak_from_this(), [](Endpoint& self) { self.on_drained(); });
}

Error Endpoint::outcome() const {
  if (first_error_) return first_error_;
  if (has_closed_gracefully()) return {};
  if (peer_hung_up_)
    return {Errc::peer_lost, peer_address_ + " ended without closing the connection: it died or aborted"};
  const Error failure = link_->failure();
  if (!failure) return {Errc::device_failure, "the link to " + peer_address_ + " failed, and the device gave no cause"};
  return {failure.code(), "the link to " + peer_address_ + " failed: " + failure.what()};
}

void Endpoint::on_flushed() {
  if (phase_ == Phase::flushing) finish(outcome());
}

void Endpoint::on_drained() {
  on_flushed();
  if (phase_ != Phase::closed) return;
  if (link_) link_->detach();
  // The pair destroys the link first: a device that never drained may be reading those blocks until then.
  core_->dispose(
      std::make_shared<std::pair<Sender, std::shared_ptr<Link>>>(std::exchange(sender_, {}), std::move(link_)));
  phase_ = Phase::gone;
  shard_.remove(*this);
}

void Endpoint::begin_stop() {
  if (phase_ == Phase::live) fail(Error(Errc::stopped, "the connection's poller has stopped"));
}

// The link and its blocks stay until the last owner goes, as nobody is left to see it drained.
void Endpoint::on_stop() {
  if (phase_ == Phase::gone) return;
  link_->detach();
  on_flushed();
  phase_ = Phase::gone;
  shard_.remove(*this);
}

void Endpoint::finish(const Error& outcome) {
  phase_ = Phase::closed;
  discarding_ = true;
  admission_.close_with(outcome.code());
  receiver_.drop_partial_message();
  core_->background().post([channel = channel_, goodbye = !outcome] {
    if (const auto open_channel = channel.lock()) open_channel->hang_up(goodbye);
  });
  const Handlers handlers = std::exchange(handlers_, {});
  call(handlers.on_close, outcome);
  leave_scope();
}

}  // namespace cqpoll::detail
