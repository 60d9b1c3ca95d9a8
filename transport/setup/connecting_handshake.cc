#include "transport/setup/connecting_handshake.h"

#include <utility>

#include "runtime/poller_access.h"
#include "transport/setup/option_ranges.h"

namespace cqpoll::detail {

ConnectingHandshake::ConnectingHandshake(const std::shared_ptr<TransportCore>& core, Target target,
                                         const ConnectOptions& options, const ForeignWire* foreign_wire)
    : Handshake(core, core->next_shard(), Lane::Role::client, foreign_wire),
      timeout_(options.timeout.value_or(core_->options.peer_timeout)),
      lookup_(std::move(target.lookup)),
      is_looking_up_name_(lookup_ && !lookup_->wait_for({})) {
  core_->require_running("cannot connect");
  in_range("the length of a hello's data", options.data.size(), kHelloDataSizes);
  if (options.timeout) in_range("a connect's timeout (ms)", options.timeout->count(), kTimeoutsMs);
  peer_address_ = std::move(target.peer_address);
  socket_ = std::move(target.socket);
  read_ahead_ = std::move(target.bytes_read);
}

Connection ConnectingHandshake::connect(const std::shared_ptr<ConnectingHandshake>& handshake, Handlers handlers) {
  const auto endpoint = make_guarded<Endpoint>(handshake->core_, handshake->shard_, handshake->peer_address_,
                                               std::move(handlers), nullptr, handshake->foreign_wire_);
  Connection connection = endpoint->handlers().make_handle();

  // The endpoint joins its shard before the handshake starts, so that a stop at any moment finds the endpoint.
  const bool is_posted = endpoint->post([handshake](Endpoint& self) {
    self.start(handshake, handshake->timeout_);
    const std::error_code refusal =
        handshake->core_->background.post([handshake, shared = self.share()] { handshake->start(shared); });
    if (refusal) self.fail(Error(Errc::stopped, "cannot connect: the runtime has stopped"));
  });
  if (!is_posted) throw refusal_of(handshake->shard_.poller(), "cannot connect");
  join_current_scope(endpoint);
  return connection;
}

void ConnectingHandshake::start(const std::shared_ptr<Endpoint>& endpoint) noexcept {
  endpoint_ = endpoint;
  run([this] {
    if (socket_) {
      on_connected();
      return;
    }
    std::shared_ptr(lookup_)->then([this, weak = weak_from_this()] {
      if (const auto self = weak.lock()) run([this] { on_lookup_end(); });
    });
  });
}

void ConnectingHandshake::on_lookup_end() {
  is_looking_up_name_.store(false);
  dialer_ = std::make_shared<Dialer>(core_, std::exchange(lookup_, nullptr)->addresses());
  dial();
}

void ConnectingHandshake::dial() {
  dialer_->dial([this, weak = weak_from_this()](UninheritedFd socket, const Error& error) {
    if (const auto self = weak.lock()) run([&] { on_dialed(std::move(socket), error); });
  });
}

void ConnectingHandshake::on_dialed(UninheritedFd socket, const Error& error) {
  if (socket_) {
    on_dialed_again(std::move(socket), error);
    return;
  }
  if (error) throw Error(error);
  socket_ = std::move(socket);
  on_connected();
}

void ConnectingHandshake::limit_probe(std::chrono::milliseconds time) {
  timer_ = core_->timers().start(time, [weak = endpoint_, time](std::error_code stopped) {
    const std::shared_ptr<Endpoint> endpoint = weak.lock();
    if (stopped || !endpoint) return;
    endpoint->post_until_stopped([time](Endpoint& self) {
      self.give_up_lane({Errc::timed_out, "the peer answers over TCP, but nothing came back through the device in " +
                                              std::to_string(time.count()) + " ms; check the GID and the route"});
    });
  });
}

void ConnectingHandshake::hang_up() noexcept {
  if (dialer_) dialer_->cancel();
  Handshake::hang_up();
}

}  // namespace cqpoll::detail
