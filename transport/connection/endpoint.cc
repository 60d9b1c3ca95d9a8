// Who owns an endpoint, and the ways in which it ends.
#include "transport/connection/endpoint.h"

#include <limits>

#include "runtime/poller_core.h"
#include "transport/lane/shard.h"
#include "transport/setup/handshake.h"
#include "transport/setup/listener_core.h"
#include "transport/setup/transport_core.h"

namespace cqpoll::detail {
namespace {

// A healthy device drains in microseconds. One that is dead, or never says that a queue's receives have ended, does
// not.
constexpr std::chrono::seconds kDrainTimeout{1};

constinit std::atomic<std::uint64_t> endpoints_made{0};

}  // namespace

Endpoint::Endpoint(std::shared_ptr<TransportCore> core, Shard& shard, std::string peer_address, Handlers handlers,
                   std::shared_ptr<Acceptor> acceptor)
    : id_(++endpoints_made),
      core_(std::move(core)),
      shard_(shard),
      poller_(shard.poller()),
      peer_address_(std::move(peer_address)),
      acceptor_(std::move(acceptor)),
      listener_alive_(acceptor_ ? &acceptor_->listener_alive() : nullptr),
      admission_(core_->options().max_message_size, core_->options().send_queue_bytes),
      handlers_(std::move(handlers)),
      receiver_(core_->options(), shard.reassembly_room()) {}

Endpoint::~Endpoint() = default;

ConnectionStats Endpoint::stats() const {
  const bool has_opened = opened_.load();
  return {id_,
          peer_address_,
          has_opened ? info_.backend : "",
          has_opened ? info_.device : "",
          {bytes_sent_.get(), bytes_received_.get(), credit_waits_.get()},
          ended_.load() ? first_error_ : Error()};
}

Connection Endpoint::new_handle() {
  Connection handle(*this);
  handle.share_ = shared_from_this();
  add_handle();
  return handle;
}

void Endpoint::drop_handle() {
  if (handles_.fetch_sub(1) == 1 && is_abandoned()) release({});
}

void Endpoint::release(const ReleaseToken& hold) {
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

void Endpoint::begin_close() {
  request_flush();
  closing_ = true;
  admission_.close();
}

// A silent peer is asked, through the link, to answer. That finds a frozen process, whose NIC would go on
// acknowledging, and a broken fabric beside a healthy TCP path.
void Endpoint::tick() {
  constexpr int kPingAfter = 2;
  constexpr int kFailAfter = kTicks - 1;  // the first tick may come almost a whole one after the last packet
  if (phase_ != Phase::live || !opened_.load()) return;
  const int silent = silence_.note(receiver_.packets_received());
  if (silent >= kFailAfter) {
    return fail(Error(Errc::timed_out, peer_address_ + " has been silent for " + core_->describe_timeout() +
                                           "; it is frozen or cut off"));
  }
  // A slow reader has to speak unasked, as the peer's ping waits behind its data.
  const bool owes_a_word = own_silence_.note(sender_.packets_made()) > 0 && sender_.window().owes_any();
  const bool wants_ping = silent >= kPingAfter || (owes_a_word && !sender_.grant_early());
  if (wants_ping && !std::exchange(awaits_pong_, true)) sender_.raise(PacketHeader::ping);
  if (sender_.has_packet_ready()) request_flush();

  // A device retries for ever while the peer posts no receive, and the blocks that it holds meanwhile are shared.
  if (own_device_ == 0 || !sender_.holds_blocks()) send_progress_.ticks = 0;
  if (send_progress_.note(sender_.packets_sent()) >= kTicks) {
    return fail(Error(Errc::timed_out, peer_address_ + " has had no room to receive for " + core_->describe_timeout()));
  }
  const std::uint32_t progress =
      receiver_.packets_received() - small_talk_ + (one_sided_ ? one_sided_->chunks_done() : 0);
  if (closing_ && close_progress_.note(progress) >= kTicks) {
    fail(Error(Errc::timed_out,
               peer_address_ + " has taken nothing for " + core_->describe_timeout() + " while closing"));
  }
}

// The socket may overtake packets that have arrived but are not polled yet, so the verdict waits for the flush.
void Endpoint::on_hang_up() {
  peer_hung_up_ = phase_ == Phase::live;
  begin_drain();
}

void Endpoint::fail(const Error& error) {
  if (phase_ >= Phase::closed) return;
  if (!first_error_) first_error_ = error;
  discarding_ = true;
  begin_drain();
}

void Endpoint::begin_drain() {
  if (phase_ != Phase::live) return;
  phase_ = Phase::flushing;
  admission_.close();
  if (!link_) return on_drained();
  link_->begin_drain();
  await_drain(kTicks * core_->options().peer_timeout);
}

// A link that is not even flushed is kept: its completions may yet come, and would be taken for those of the next link
// with its number.
void Endpoint::await_drain(std::chrono::milliseconds patience) {
  core_->call_later(kDrainTimeout, weak_from_this(), [patience](Endpoint& self) {
    if (self.phase_ == Phase::gone) return;
    self.on_flushed();
    if (!self.link_->is_settled() && patience.count() <= 0) self.link_->abandon();
    self.link_->is_settled() ? self.on_drained() : self.await_drain(patience - kDrainTimeout);
  });
}

Error Endpoint::outcome() const {
  if (first_error_) return first_error_;
  if (has_closed_gracefully()) return {};
  const Error failure = link_ ? link_->failure() : Error();
  if (peer_hung_up_ && (!failure || failure.code() == Errc::peer_lost)) {
    return {Errc::peer_lost, peer_address_ + " ended without closing the connection: it died or aborted"};
  }
  if (!failure) return {Errc::device_failure, "the link to " + peer_address_ + " failed, and the device gave no cause"};
  return {failure.code(), "the link to " + peer_address_ + " failed: " + failure.what()};
}

void Endpoint::on_flushed() {
  if (phase_ == Phase::flushing) finish(outcome());
}

void Endpoint::on_drained() {
  on_flushed();
  if (phase_ != Phase::closed) return;
  if (link_) detach_link();
  end_operations();
  // The link is destroyed first: a device that never drained may be using the others' memory until then.
  struct Remains {
    Sender sender;
    std::unique_ptr<OneSided> one_sided;
    std::shared_ptr<Link> link;
  };
  core_->dispose(
      std::make_shared<Remains>(Remains{std::exchange(sender_, {}), std::move(one_sided_), std::move(link_)}));
  phase_ = Phase::gone;
  shard_.remove(*this);
}

void Endpoint::detach_link() {
  link_->detach();
  shard_.remove_link_on(*queue_);
}

void Endpoint::begin_stop() {
  if (phase_ == Phase::live) fail(Error(Errc::stopped, "the connection's poller has stopped"));
}

// The link and its blocks stay until the last owner goes, as nobody is left to see it drained.
void Endpoint::on_stop() {
  if (phase_ == Phase::gone) return;
  detach_link();
  on_flushed();
  end_operations();
  phase_ = Phase::gone;
  shard_.remove(*this);
}

bool Endpoint::device_may_use_memory() const {
  return one_sided_ && one_sided_->awaits_device() && link_ && link_->may_use_memory();
}

// That hands the user's memory back. So a link that was never flushed goes first, though that is slow; it is detached.
void Endpoint::end_operations() {
  if (device_may_use_memory()) link_.reset();
  if (one_sided_) one_sided_->fail(first_error_ ? first_error_ : Error(Errc::closed, "the connection has closed"));
}

void Endpoint::finish(const Error& outcome) {
  phase_ = Phase::closed;
  discarding_ = true;
  admission_.close_with(outcome.code());
  receiver_.take_message();
  core_->background().post([channel = channel_] {
    if (const auto open_channel = channel.lock()) open_channel->hang_up();
  });
  first_error_ = outcome;
  ended_.store(true);
  if (!is_undertaker_) core_->ledger().note_end(*this);
  if (!device_may_use_memory()) end_operations();
  const Handlers handlers = std::exchange(handlers_, {});
  call(handlers.on_close, outcome);
  leave_scope();
}

}  // namespace cqpoll::detail
