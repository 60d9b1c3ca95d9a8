#include "transport/setup/client_handshake.h"

#include <utility>

#include "runtime/log.h"
#include "runtime/poller_access.h"
#include "transport/setup/option_ranges.h"

namespace cqpoll::detail {
namespace {

Error not_offered() { return {Errc::protocol_error, "the peer chose a back end that was not offered"}; }

}  // namespace

Connection ClientHandshake::connect(const std::shared_ptr<TransportCore>& core, Target target, Handlers handlers,
                                    const ConnectOptions& options) {
  core->require_running("cannot connect");
  in_range("the length of a hello's data", options.data.size(), kHelloDataSizes);
  if (options.timeout) in_range("a connect's timeout (ms)", options.timeout->count(), kTimeoutsMs);
  Shard& shard = core->next_shard();
  const auto endpoint = make_guarded<Endpoint>(core, shard, target.peer_address, std::move(handlers), nullptr);
  const auto handshake = std::make_shared<ClientHandshake>(core, shard, std::move(target), options);
  Connection connection = endpoint->handlers().make_handle();

  // The endpoint joins its shard before the handshake starts, so that a stop at any moment finds the endpoint.
  const bool is_posted = endpoint->post([core, handshake](Endpoint& self) {
    self.start(handshake, handshake->timeout_);
    const std::error_code refusal =
        core->background.post([handshake, shared = self.share()] { handshake->start(shared); });
    if (refusal) self.fail(Error(Errc::stopped, "cannot connect: the runtime has stopped"));
  });
  if (!is_posted) throw refusal_of(shard.poller(), "cannot connect");
  join_current_scope(endpoint);
  return connection;
}

ClientHandshake::ClientHandshake(std::shared_ptr<TransportCore> core, Shard& shard, Target target,
                                 const ConnectOptions& options)
    : Handshake(std::move(core), shard, Lane::Role::client),
      timeout_(options.timeout.value_or(core_->options.peer_timeout)),
      lookup_(std::move(target.lookup)),
      is_looking_up_name_(lookup_ && !lookup_->wait_for({})),
      hello_(own_hello(options.data)) {
  peer_address_ = std::move(target.peer_address);
  socket_ = std::move(target.socket);
  read_ahead_ = std::move(target.bytes_read);
}

void ClientHandshake::start(const std::shared_ptr<Endpoint>& endpoint) noexcept {
  endpoint_ = endpoint;
  run([this] {
    if (socket_) {
      make_hello(core_->devices().offered_providers());
      return;
    }
    std::shared_ptr(lookup_)->then([weak = weak_self()] {
      if (const auto self = weak.lock()) self->run([&] { self->on_lookup_end(); });
    });
  });
}

void ClientHandshake::on_lookup_end() {
  is_looking_up_name_.store(false);
  dialer_ = std::make_shared<Dialer>(core_, std::exchange(lookup_, nullptr)->addresses());
  dial();
}

void ClientHandshake::dial() {
  dialer_->dial([weak = weak_self()](UninheritedFd socket, const Error& error) {
    if (const auto self = weak.lock()) self->run([&] { self->on_dialed(std::move(socket), error); });
  });
}

// A silent server is given up only for one that accepts, because it may just be slow.
void ClientHandshake::on_dialed(UninheritedFd socket, const Error& error) {
  const bool has_silent_server = static_cast<bool>(socket_);
  if (error && has_silent_server) return;
  if (error) throw Error(error);
  core_->watcher().unwatch(socket_.get());
  socket_ = std::move(socket);
  if (has_silent_server) {
    reader_.reset();
    send_hello();
  } else {
    make_hello(core_->devices().offered_providers());
  }
}

// The hello offers a link of the first provider that works, and names one other provider that the server may ask for.
void ClientHandshake::make_hello(Providers providers) {
  const auto send = [this, providers](const Error& failure) {
    if (failure && !takes_tcp()) throw Error(failure);
    if (hello_.link && providers.size() > 1) {
      hello_.other_backend = providers[hello_.link->backend == providers[0]->code() ? 1 : 0]->code();
    }
    send_hello();
  };
  auto offer = [this, providers = std::move(providers)] {
    new_link_ = {};
    offer_link(hello_, providers, nullptr);
  };
  if (takes_only_tcp()) {
    send(error_of(offer));
  } else {
    run_blocking(std::move(offer), send);
  }
}

// A server that accepts the socket and then says nothing gets only its share of the time before the next is tried.
void ClientHandshake::send_hello() {
  write(encode(hello_));
  if (dialer_ && dialer_->addresses_left() != 0) {
    const auto share = timeout_ / static_cast<std::int64_t>(2 * (dialer_->addresses_left() + 1));
    timer_ = core_->timers().start(share, [weak = weak_self()](std::error_code stopped) {
      if (const auto self = weak.lock(); self && !stopped) self->run([&] { self->dial(); });
    });
  }
  read_hello();
}

void ClientHandshake::hang_up() noexcept {
  if (dialer_) dialer_->cancel();
  Handshake::hang_up();
}

void ClientHandshake::on_hello() {
  timer_ = {};
  if (dialer_) std::exchange(dialer_, nullptr)->cancel();
  const Hello sent = std::exchange(hello_, own_hello({}));
  if (peer_.other_backend && peer_.other_backend == sent.other_backend) {
    make_hello({&core_->devices().provider_of(*sent.other_backend)});
  } else if (peer_.link) {
    probe_offered_link();
  } else if (!both_take_tcp()) {
    throw not_offered();
  } else if (takes_only_tcp()) {
    use_in_band_link("");
  } else {
    use_in_band_link(!sent.why_no_link.empty() ? sent.why_no_link : "the peer says: " + quoted(peer_.why_no_link));
  }
}

void ClientHandshake::probe_offered_link() {
  if (!new_link_.link || new_link_.device->provider().code() != peer_.link->backend) throw not_offered();
  run_blocking([this] { connect_link(peer_.link->address); }, [this](const Error& error) { on_link_connected(error); });
}

void ClientHandshake::on_link_connected(const Error& error) {
  if (error) {
    if (!both_take_tcp() || error.code() == Errc::protocol_error) throw Error(error);
    fall_back(error.what());
    return;
  }
  use_offered_link();

  // The probe gets at most half of the timeout, so that a fallback has time too.
  const auto probe_time = std::min<std::chrono::milliseconds>(timeout_ / 2, std::chrono::seconds(3));
  timer_ = core_->timers().start(probe_time, [weak = endpoint_, probe_time](std::error_code stopped) {
    const std::shared_ptr<Endpoint> endpoint = weak.lock();
    if (stopped || !endpoint) return;
    endpoint->post_until_stopped([probe_time](Endpoint& self) {
      self.give_up_lane("nothing came back through the device in " + std::to_string(probe_time.count()) +
                        " ms; check the GID and the route");
    });
  });
}

}  // namespace cqpoll::detail
