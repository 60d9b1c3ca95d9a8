#include "transport/setup/handshake.h"

#include <sys/epoll.h>

#include <algorithm>

namespace cqpoll::detail {
namespace {

Error hung_up() { return {Errc::peer_lost, "the peer hung up during the handshake; is it a cqpoll program?"}; }

Error stray_bytes() { return {Errc::protocol_error, "the peer sent stray bytes after its hello"}; }

}  // namespace

Handshake::Handshake(std::shared_ptr<TransportCore> core, Shard& shard, Lane::Role role)
    : core_(std::move(core)), shard_(shard), reader_(core_->devices().known_codes()), role_(role) {}

void Handshake::run_blocking(std::function<void()> work, std::function<void(const Error&)> next) {
  core_->watcher().unwatch(socket_.get());
  auto job = [self = share(), work = std::move(work), next = std::move(next)]() mutable {
    if (self->has_hung_up_.load()) return;
    const Error error = error_of(work);
    const PollerHandle background = self->core_->background;
    background.post([self = std::move(self), next = std::move(next), error] { self->run([&] { next(error); }); });
  };
  if (const std::error_code refusal = core_->blocking().post(std::move(job)))
    throw Error(refusal, "the runtime has stopped");
}

void Handshake::discard_new_link() noexcept {
  DeviceSet::NewLink unused = std::exchange(new_link_, {});
  if (unused.link) unless_out_of_memory([&] { core_->blocking().destroy(std::move(unused.link)); });
}

void Handshake::run_when(std::uint32_t events, std::function<void()> step) {
  core_->watcher().watch(socket_.get(), events, [self = share(), step = std::move(step)] { self->run(step); });
}

void Handshake::read_hello() {
  std::optional<Hello> hello;
  while (!hello) {
    std::string bytes = read_ahead_.substr(0, reader_.bytes_wanted());
    read_ahead_.erase(0, bytes.size());
    if (bytes.empty()) {
      bytes.resize(reader_.bytes_wanted());
      const ssize_t count = ::recv(socket_.get(), bytes.data(), bytes.size(), MSG_DONTWAIT);
      if (count < 0 && errno == EAGAIN) {
        run_when(EPOLLIN, [this] { read_hello(); });
        return;
      }
      if (count <= 0) throw hung_up();
      bytes.resize(static_cast<std::size_t>(count));
    }
    hello = reader_.feed(bytes);
  }
  if (!read_ahead_.empty()) throw stray_bytes();
  peer_ = std::move(*hello);
  reader_.reset();
  on_hello();
}

// Everything that a handshake writes is far smaller than an idle socket's buffer, so it is taken whole or not at all.
void Handshake::write(std::string_view bytes) {
  const ssize_t count = ::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
  if (count != std::ssize(bytes)) throw hung_up();
}

Hello Handshake::own_hello(const std::string& data) const {
  const TransportOptions& options = core_->options;
  return {.window = static_cast<std::uint16_t>(options.rq_size),
          .buffer_size = static_cast<std::uint32_t>(options.buffer_size),
          .max_message_size = options.max_message_size,
          .features = kSupportedFeatures,
          .takes_tcp = takes_tcp(),
          .data = data};
}

void Handshake::offer_link(Hello& hello, const Providers& providers, const LinkOffer* peer) try {
  const Providers allowed = core_->devices().offered_providers();
  if (allowed.empty()) throw Error(Errc::refused, "it is set to use TCP only");
  if (std::ranges::count(allowed, providers.front()) == 0) {
    throw Error(Errc::refused, "it is set to use " + std::string(allowed.front()->name()) + " only");
  }
  new_link_ = core_->devices().make_link(providers, shard_.index(), shard_.poller(), peer);
  if (peer != nullptr) connect_link(peer->address);
  hello.link = {*new_link_.device->provider().code(), new_link_.device->id(), new_link_.link->local_address()};
} catch (const Error& error) {
  new_link_ = {};
  hello.why_no_link = error.what();
  throw;
}

void Handshake::connect_link(std::string_view peer_address) {
  new_link_.link->connect({peer_address, peer_.buffer_size, socket_});
}

void Handshake::use_offered_link(std::function<void()> then) {
  run_when(EPOLLIN, [this] { read_after_hello(); });
  hand_over_link({}, std::move(then));
}

void Handshake::use_in_band_link(const std::string& fallback_reason) {
  discard_new_link();
  core_->watcher().unwatch(socket_.get());
  DeviceSet& devices = core_->devices();
  new_link_ = devices.make_link({devices.in_band_provider()}, shard_.index(), shard_.poller(), nullptr);
  connect_link({});
  hand_over_link(fallback_reason, {});
}

void Handshake::hand_over_link(const std::string& fallback_reason, std::function<void()> then) {
  auto [link, device] = std::exchange(new_link_, {});
  const bool is_in_band = device->provider().is_in_band();
  const Lane::Config config{.role = role_,
                            .max_window = static_cast<std::uint32_t>(core_->options.rq_size),
                            .peer_window = peer_.window,
                            .own_device = device->id(),
                            .peer_device = peer_.link ? peer_.link->device_id : 0,
                            .is_in_band = is_in_band,
                            .may_fall_back = !is_in_band && both_take_tcp()};
  ConnectionTerms terms{.info = {.backend = std::string(device->provider().name()),
                                 .device = device->name(),
                                 .fallback_reason = fallback_reason,
                                 .peer_data = peer_.data,
                                 .max_message_size = std::min(core_->options.max_message_size, peer_.max_message_size)},
                        .features = peer_.features & kSupportedFeatures};
  auto attach = [lane = make_guarded<Lane>(std::move(link), config), terms = std::move(terms),
                 then = std::move(then)](Endpoint& self) mutable {
    self.attach_lane(std::move(lane), std::move(terms));
    if (then) then();
  };
  const std::shared_ptr<Endpoint> endpoint = endpoint_.lock();
  if (!endpoint || !endpoint->post_until_stopped(std::move(attach)))
    throw Error(Errc::stopped, "the connection's poller has stopped");
}

void Handshake::fall_back(const std::string& reason) noexcept {
  if (!socket_) return;
  run([&] {
    if (!both_take_tcp()) throw Error(Errc::device_failure, reason);
    write({&kFallBack, 1});
    use_in_band_link("the RDMA path does not work: " + reason);
  });
}

void Handshake::read_after_hello() {
  char byte = 0;
  const ssize_t count = ::recv(socket_.get(), &byte, 1, MSG_DONTWAIT);
  if (count < 0 && errno == EAGAIN) return;
  if (count > 0) {
    if (byte != kFallBack || role_ != Lane::Role::server || !both_take_tcp()) throw stray_bytes();
    use_in_band_link("the client found that the RDMA path does not work");
    return;
  }
  hang_up();
  if (const auto endpoint = endpoint_.lock()) endpoint->request(Request::hang_up);
}

void Handshake::give_up(const Error& error) noexcept {
  hang_up();
  const std::shared_ptr<Endpoint> endpoint = endpoint_.lock();
  if (!endpoint) return;
  const bool is_told = unless_out_of_memory([&] {
    const Error named(error.code(), "connection to " + peer_address_ + " failed: " + error.what());
    endpoint->post_until_stopped([named](Endpoint& self) { self.fail(named); });
  });
  if (!is_told) endpoint->request(Request::hang_up);
}

void Handshake::hang_up() noexcept {
  has_hung_up_.store(true);
  timer_ = {};
  const UninheritedFd closed = std::move(socket_);
  if (closed) core_->watcher().unwatch(closed.get());
}

}  // namespace cqpoll::detail
