#include "transport/setup/client_handshake.h"

#include <sys/epoll.h>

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
      data_(options.data),
      timeout_(options.timeout.value_or(core_->options.peer_timeout)),
      untried_addresses_(std::move(target.addresses)) {
  peer_address_ = std::move(target.peer_address);
  socket_ = std::move(target.socket);
  read_ahead_ = std::move(target.bytes_read);
}

void ClientHandshake::start(const std::shared_ptr<Endpoint>& endpoint) {
  endpoint_ = endpoint;
  run([this] {
    if (socket_) {
      send_first_hello();
    } else {
      connect_to_next_address();
    }
  });
}

void ClientHandshake::connect_to_next_address() {
  while (!untried_addresses_.empty()) {
    const SocketAddress address = untried_addresses_.front();
    untried_addresses_.erase(untried_addresses_.begin());
    hang_up();
    try {
      socket_ = open_socket(address);
    } catch (const Error&) {
      if (untried_addresses_.empty()) throw;
      continue;  // a name may have an IPv6 address although this host has no IPv6
    }
    if (::connect(socket_.get(), address.get(), address.size) == 0 || errno == EINPROGRESS) {
      run_when(EPOLLOUT, [this] { on_socket_connected(); });
      return;
    }
    connect_error_ = errno;
  }
  const std::error_code code(connect_error_, std::generic_category());
  throw Error(code, code.message() + (connect_error_ == ECONNREFUSED ? "; is a listener running there?" : ""));
}

// The call may be spurious. The socket then has neither an error nor a peer.
void ClientHandshake::on_socket_connected() {
  socklen_t size = sizeof(connect_error_);
  ::getsockopt(socket_.get(), SOL_SOCKET, SO_ERROR, &connect_error_, &size);
  SocketAddress peer;
  if (connect_error_ != 0) {
    connect_to_next_address();
  } else if (::getpeername(socket_.get(), peer.get(), &peer.size) == 0) {
    send_first_hello();
  }
}

void ClientHandshake::send_first_hello() {
  untried_addresses_ = std::vector<SocketAddress>();
  send_hello(core_->devices().offered_providers());
}

// The hello offers a link of the first provider that works, and names one other provider that the server may ask for.
void ClientHandshake::send_hello(const Providers& providers) {
  Hello hello = own_hello(std::exchange(data_, {}));
  const Error failure = offer_link(hello, providers, nullptr);
  if (failure && !takes_tcp()) throw Error(failure);
  if (hello.link && providers.size() > 1) {
    hello.other_backend = providers[hello.link->backend == providers[0]->code() ? 1 : 0]->code();
  }
  other_backend_ = hello.other_backend;
  why_no_link_ = hello.why_no_link;
  write(encode(hello));
  read_hello();
}

void ClientHandshake::on_hello() {
  if (peer_.other_backend && peer_.other_backend == other_backend_) {
    send_hello({&core_->devices().provider_of(*other_backend_)});
  } else if (peer_.link) {
    probe_offered_link();
  } else if (!both_take_tcp()) {
    throw not_offered();
  } else if (takes_only_tcp()) {
    use_in_band_link("");
  } else {
    use_in_band_link(!why_no_link_.empty() ? why_no_link_ : "the peer says: " + quoted(peer_.why_no_link));
  }
}

void ClientHandshake::probe_offered_link() {
  if (!new_link_.link || new_link_.device->provider().code() != peer_.link->backend) throw not_offered();
  try {
    connect_link(peer_.link->address);
  } catch (const Error& error) {
    if (!both_take_tcp() || error.code() == Errc::protocol_error) throw;
    fall_back(error.what());
    return;
  }
  use_offered_link();

  // The probe gets at most half of the timeout, so that a fallback has time too.
  const auto probe_time = std::min<std::chrono::milliseconds>(timeout_ / 2, std::chrono::seconds(3));
  timer_ = core_->timers().start(probe_time, [weak = endpoint_, probe_time](std::error_code stopped) {
    const std::shared_ptr<Endpoint> endpoint = weak.lock();
    if (stopped || !endpoint) return;
    endpoint->post([probe_time](Endpoint& self) {
      self.give_up_lane("nothing came back through the device in " + std::to_string(probe_time.count()) +
                        " ms; check the GID and the route");
    });
  });
}

}  // namespace cqpoll::detail
