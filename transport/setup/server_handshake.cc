#include "transport/setup/server_handshake.h"

#include "runtime/log.h"

namespace cqpoll::detail {

ServerHandshake::ServerHandshake(const std::shared_ptr<TransportCore>& core,
                                 std::shared_ptr<const ListenerState> listener, std::function<void()> on_half_open_end)
    : Handshake(core, core->next_shard(), Lane::Role::server),
      listener_(std::move(listener)),
      on_half_open_end_(std::move(on_half_open_end)) {}

void ServerHandshake::start(UninheritedFd socket, std::string bytes_read) {
  socket_ = std::move(socket);
  read_ahead_ = std::move(bytes_read);
  peer_address_ = peer_address_of(socket_.get());
  const std::chrono::milliseconds timeout = core_->options.peer_timeout;
  timer_ = core_->timers().start(timeout, [weak = weak_from_this(), timeout](std::error_code stopped) {
    if (stopped) return;
    const auto self = std::static_pointer_cast<ServerHandshake>(weak.lock());
    if (self)
      self->refuse(Error(Errc::timed_out, "no hello arrived within " + std::to_string(timeout.count()) + " ms"));
  });
  run([this] { read_hello(); });
}

void ServerHandshake::refuse(const Error& error) {
  if (state_ != State::decided) give_up(error);
}

void ServerHandshake::on_hello() {
  if (state_ == State::awaiting_first_hello) screen_client();
  peer_.data = screened_data_;

  Hello hello = own_hello(listener_->options.data);
  if (peer_.link) {
    const Provider& provider = core_->devices().provider_of(peer_.link->backend);
    const Error failure = offer_link(hello, {&provider}, &*peer_.link);
    if (failure && ask_for_other_backend(hello)) return;
    if (failure && !takes_tcp()) {
      throw Error(failure.code(), "the server cannot use " + std::string(provider.name()) + ": " + failure.what());
    }
  }

  if (hello.link) {
    accept_offered_link(hello);
  } else if (both_take_tcp()) {
    accept_in_band(hello);
  } else if (peer_.link) {
    throw Error(Errc::refused, "the client requires RDMA of a kind that the server cannot use: " + hello.why_no_link);
  } else {
    throw Error(Errc::refused, "the server requires RDMA, which the client cannot use: " + quoted(peer_.why_no_link));
  }
}

void ServerHandshake::screen_client() {
  state_ = State::screening;
  if (!listener_->is_open.load()) throw Error(Errc::refused, "the listener is closed");
  if (const auto& screen = listener_->options.screen) {
    if (const std::optional<std::string> reason = screen(peer_address_, peer_.data))
      throw Error(Errc::refused, *reason);
  }
  screened_data_ = peer_.data;
}

// The server may ask once, and only for the back end that the client has named. Returns whether it has asked.
bool ServerHandshake::ask_for_other_backend(Hello& hello) {
  if (state_ == State::awaiting_second_hello || !peer_.other_backend) return false;
  DeviceSet& devices = core_->devices();
  const Provider* alternative = devices.usable_alternative(devices.provider_of(peer_.link->backend));
  if (alternative == nullptr || alternative->code() != peer_.other_backend) return false;
  state_ = State::awaiting_second_hello;
  hello.other_backend = peer_.other_backend;
  write(encode(hello));
  read_hello();
  return true;
}

void ServerHandshake::accept_in_band(const Hello& hello) {
  write(encode(hello));
  make_endpoint();
  if (takes_only_tcp()) {
    use_in_band_link("");
  } else {
    use_in_band_link(peer_.link ? hello.why_no_link : "the peer says: " + quoted(peer_.why_no_link));
  }
}

// The client sends its first packet as soon as it has the reply. So the reply waits until the data poller has the lane.
void ServerHandshake::accept_offered_link(const Hello& hello) {
  make_endpoint();
  const auto send_reply = [weak = weak_from_this(), reply = encode(hello)] {
    const auto self = std::static_pointer_cast<ServerHandshake>(weak.lock());
    if (self && self->socket_) self->run([&] { self->write(reply); });
  };
  use_offered_link([background = core_->background, send_reply] { background.post(send_reply); });
}

void ServerHandshake::make_endpoint() {
  const auto endpoint = make_guarded<Endpoint>(core_, shard_, peer_address_, Handlers{}, end_half_open());
  const bool is_posted = endpoint->post([channel = weak_from_this(), timeout = core_->options.peer_timeout](
                                            Endpoint& self) { self.start(channel, timeout); });
  if (!is_posted) throw Error(Errc::stopped, "the server's poller has stopped");
  endpoint_ = endpoint;
}

// Returns the listener, which this object does not need any longer.
std::shared_ptr<const ListenerState> ServerHandshake::end_half_open() {
  state_ = State::decided;
  timer_ = {};
  screened_data_ = std::string();
  const std::function<void()> on_half_open_end = std::exchange(on_half_open_end_, nullptr);
  on_half_open_end();
  return std::move(listener_);
}

void ServerHandshake::give_up(const Error& error) noexcept {
  if (state_ == State::decided) {
    Handshake::give_up(error);
    return;
  }
  const std::shared_ptr<Handshake> self = weak_from_this().lock();  // ending the watch would destroy this object
  const bool is_foreign = state_ == State::awaiting_first_hello && !reader_.has_magic();
  const std::shared_ptr<const ListenerState> listener = end_half_open();
  if (is_foreign && listener->is_open.load() && listener->options.on_foreign) {
    core_->watcher().unwatch(socket_.get());
    listener->options.on_foreign({socket_.release(), reader_.received() + read_ahead_});
    return;
  }
  // A client that says nothing and leaves is a port scan or a health check, and not worth a line in the log.
  if (error.code() != Errc::peer_lost) log_traffic_warning("refused " + peer_address_ + ": " + error.what());
  const std::string refusal = encode_refusal(error.what());
  ::send(socket_.get(), refusal.data(), refusal.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
  hang_up();
}

}  // namespace cqpoll::detail
