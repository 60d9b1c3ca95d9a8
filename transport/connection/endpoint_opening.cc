// How an endpoint proves its path, and takes another if that fails: the client pings, the server answers, and the
// client says that it is open. Until then no frame is sent, so falling back loses nothing.
#include "transport/connection/endpoint.h"
#include "transport/lane/shard.h"
#include "transport/setup/handshake.h"
#include "transport/setup/listener_core.h"
#include "transport/setup/transport_core.h"

namespace cqpoll::detail {

void Endpoint::enlist(std::weak_ptr<ControlChannel> channel) {
  channel_ = std::move(channel);
  shard_.add(shared_from_this());
}

void Endpoint::attach(Path path) {
  if (opened_.load())
    fail(Error(Errc::protocol_error, peer_address_ + " broke the protocol: it falls back after opening"));
  try {
    if (phase_ == Phase::live) shard_.add_link_on(path.link->queue());
  } catch (const Error& error) {
    fail(error);
  }
  if (phase_ != Phase::live) return core_->dispose(std::move(path.link));

  retire_link();
  link_ = std::move(path.link);
  queue_ = link_->queue().get();
  link_->attach(*this);
  may_fall_back_ = path.may_fall_back;
  info_ = {std::string(name_of(path.device ? path.device->backend() : Backend::tcp)),
           std::string(path.device ? path.device->name() : "tcp"), std::move(path.fallback_reason), path.peer.data};
  own_device_ = path.device ? path.device->id() : 0;
  peer_device_ = path.peer.link ? path.peer.link->device_id : 0;
  sender_.start(path.peer, link_->limits());
  admission_.limit_message_size(path.peer.max_message_size);
  info_.max_message_size = admission_.max_message_size();
  if (sender_.has_message_above(path.peer.max_message_size)) return fail(too_large());

  // The accepting side's link is ready first, so the connecting side speaks first.
  awaits_pong_ = !acceptor_;
  if (awaits_pong_) sender_.raise(PacketHeader::ping);
  request_flush();
}

Error Endpoint::too_large() const {
  return {Errc::message_too_large,
          "a message that was sent before the connection opened is above the limit of " + peer_address_};
}

// The link still has to be drained, which an endpoint of its own does.
void Endpoint::retire_link() {
  if (!link_) return;
  link_->detach();
  const auto undertaker = make_guarded<Endpoint>(core_, shard_, peer_address_, Handlers{}, nullptr);
  undertaker->is_undertaker_ = true;
  undertaker->enlist({});
  undertaker->sender_ = std::exchange(sender_, sender_.take_backlog());
  undertaker->queue_ = queue_;
  undertaker->link_ = std::move(link_);
  undertaker->link_->attach(*undertaker);
  undertaker->fail(Error(Errc::aborted, "the path was given up"));
  receiver_.start_over();
}

void Endpoint::give_up_path(const std::string& reason) {
  if (phase_ != Phase::live || opened_.load() || !std::exchange(may_fall_back_, false)) return;
  retire_link();
  if (acceptor_) return;  // the client decides
  core_->background().post([channel = channel_, reason] {
    if (const auto open_channel = channel.lock()) open_channel->fall_back(reason);
  });
}

void Endpoint::on_link_failure() {
  if (opened_.load() || !may_fall_back_) return begin_drain();
  // In a task, as this turn's other events are still the link's.
  post([failed = std::weak_ptr(link_)](Endpoint& self) {
    if (!self.link_ || self.link_ != failed.lock()) return;
    const Error failure = self.link_->failure();
    self.opened_.load() ? self.begin_drain() : self.give_up_path(failure ? failure.what() : "the link failed");
  });
}

void Endpoint::open() {
  opened_.store(true);
  core_->ledger().note_opening(shared_from_this());
  sender_.window().set_paused(is_paused_);
  sender_.window().open(Link::kFirstWindow, static_cast<std::uint32_t>(core_->options().rq_size));
  if (acceptor_) {
    Connection lent(*this);
    if (!is_abandoned()) handlers_ = acceptor_->accept(lent);
  } else {
    sender_.raise(PacketHeader::open);
  }
  request_flush();
  call(handlers_.on_open);
  if (is_abandoned()) begin_close();
}

void Endpoint::cancel_opening() {
  if (!opened_.load()) fail(Error(Errc::cancelled, "the connection to " + peer_address_ + " was cancelled"));
}

void Endpoint::on_handshake_deadline(std::chrono::milliseconds waited) {
  if (opened_.load()) return;
  const char* stage = !link_ ? " did not answer the handshake"
                      : own_device_ != 0
                          ? " answered over TCP, but nothing arrived through the device; check the GID and the route"
                          : " sent a hello, and nothing after it";
  fail(Error(Errc::timed_out, peer_address_ + stage + " (waited " + std::to_string(waited.count()) + " ms)"));
}

}  // namespace cqpoll::detail
