#include "transport/setup/server_handshake.h"

#include "runtime/log.h"

namespace cqpoll::detail {

ServerHandshake::ServerHandshake(const std::shared_ptr<TransportCore>& core,
                                 std::shared_ptr<const ListenerState> listener, std::function<void()> on_half_open_end)
    : Handshake(core, core->next_shard(), Lane::Role::server),
      listener_(std::move(listener)),
      on_half_open_end_(std::move(on_half_open_end)) {}

void ServerHandshake::start(UninheritedFd socket, std::string bytes_read) noexcept {
  socket_ = std::move(socket);
  read_ahead_ = std::move(bytes_read);
  run([this] {
    peer_address_ = peer_address_of(socket_.get());
    start_deadline();
    read_hello();
  });
}

void ServerHandshake::start_deadline() {
  const std::chrono::milliseconds timeout = core_->options.peer_timeout;
  timer_ = core_->timers().start(timeout, [weak = weak_from_this(), timeout](std::error_code stopped) {
    if (stopped) return;
    const auto self = std::static_pointer_cast<ServerHandshake>(weak.lock());
    if (!self) return;
    const char* stage = self->awaits_hello() ? "no hello arrived" : "the server could not make a link";
    self->refuse(Error(Errc::timed_out, stage + (" within " + std::to_string(timeout.count()) + " ms")));
  });
}

void ServerHandshake::refuse(const Error& error) {
  if (state_ != State::decided) give_up(error);
}

void ServerHandshake::on_hello() {
  const bool is_first = std::exchange(state_, State::answering) == State::awaiting_first_hello;
  if (is_first) screen_client();
  peer_.data = screened_data_;

  reply_ = own_hello(listener_->options.data);
  if (!peer_.link) {
    reply({});
    return;
  }
  run_blocking([this, is_first] { make_link_or_ask_for_other(is_first); },
               [this](const Error& failure) { reply(failure); });
}

// Runs on a blocking thread. The server may ask once, and only for the back end that the client has named.
void ServerHandshake::make_link_or_ask_for_other(bool may_ask) {
  DeviceSet& devices = core_->devices();
  const Provider& provider = devices.provider_of(peer_.link->backend);
  try {
    offer_link(reply_, {&provider}, &*peer_.link);
  } catch (const Error& error) {
    const Provider* other = may_ask && peer_.other_backend ? devices.usable_alternative(provider) : nullptr;
    if (error.code() == Errc::protocol_error || other == nullptr || other->code() != peer_.other_backend) throw;
    reply_.other_backend = peer_.other_backend;
  }
}

void ServerHandshake::reply(const Error& link_failure) {
  if (link_failure.code() == Errc::protocol_error) throw Error(link_failure);
  if (link_failure && !takes_tcp()) {
    const std::string backend(core_->devices().provider_of(peer_.link->backend).name());
    throw Error(link_failure.code(), "the server cannot use " + backend + ": " + link_failure.what());
  }

  if (reply_.other_backend) {
    state_ = State::awaiting_second_hello;
    write(encode(reply_));
    read_hello();
  } else if (reply_.link) {
    accept_offered_link();
  } else if (both_take_tcp()) {
    accept_in_band();
  } else if (peer_.link) {
    throw Error(Errc::refused, "the client requires RDMA of a kind that the server cannot use: " + reply_.why_no_link);
  } else {
    throw Error(Errc::refused, "the server requires RDMA, which the client cannot use: " + quoted(peer_.why_no_link));
  }
}

void ServerHandshake::screen_client() {
  if (!listener_->is_open.load()) throw Error(Errc::refused, "the listener is closed");
  if (const auto& screen = listener_->options.screen) {
    if (const std::optional<std::string> reason = screen(peer_address_, peer_.data))
      throw Error(Errc::refused, *reason);
  }
  screened_data_ = peer_.data;
}

void ServerHandshake::accept_in_band() {
  const Hello hello = std::exchange(reply_, {});
  write(encode(hello));
  make_endpoint();
  if (takes_only_tcp()) {
    use_in_band_link("");
  } else {
    use_in_band_link(peer_.link ? hello.why_no_link : "the peer says: " + quoted(peer_.why_no_link));
  }
}

// The client sends its first packet as soon as it has the reply. So the reply waits until the data poller has the lane.
void ServerHandshake::accept_offered_link() {
  make_endpoint();
  const auto send_reply = [weak = weak_from_this(), bytes = encode(std::exchange(reply_, {}))] {
    const auto self = std::static_pointer_cast<ServerHandshake>(weak.lock());
    if (self && self->socket_) self->run([&] { self->write(bytes); });
  };
  use_offered_link([background = core_->background, send_reply] { background.post(send_reply); });
}

void ServerHandshake::make_endpoint() {
  const auto endpoint = make_guarded<Endpoint>(core_, shard_, peer_address_, Handlers{}, end_half_open());
  const bool is_posted = endpoint->post([channel = shared_from_this(), timeout = core_->options.peer_timeout](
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
  unless_out_of_memory([&] {
    if (is_foreign && listener->is_open.load() && listener->options.on_foreign) {
      std::string bytes_read = reader_.received() + read_ahead_;
      core_->watcher().unwatch(socket_.get());
      listener->options.on_foreign({socket_.release(), std::move(bytes_read)});
      return;
    }
    // A client that says nothing and leaves is a port scan or a health check, and not worth a line in the log.
    if (error.code() != Errc::peer_lost) log_traffic_warning("refused " + peer_address_ + ": " + error.what());
    const std::string refusal = encode_refusal(error.what());
    ::send(socket_.get(), refusal.data(), refusal.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
  });
  hang_up();
}

}  // namespace cqpoll::detail
