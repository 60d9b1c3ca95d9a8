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
  if (is_half_open()) give_up(error);
}

void ServerHandshake::on_hello() {
  owes_reply_ = true;
  const bool is_first = ++hellos_read_ == 1;
  if (is_first) screen_client();
  const bool has_several_nics =
      (peer_.features & kSeveralNics) != 0 || (is_first && core_->devices().nics().has_several());
  if (has_several_nics && core_->options.max_rails > 1) features_ |= kFailover;
  if (hellos_read_ > Hello::kMostInOneHandshake)
    throw Error(Errc::protocol_error, "the client has offered more than 256 links");

  // A client without the search keeps only the latest hello's data, and never sends a hello once it has been accepted.
  reply_ = own_hello(is_half_open() ? listener_->options.data : "");
  reply_.features &= peer_.features;
  if (!peer_.link) {
    reply_.path.set_if(PathNote::wants_another, is_first && client_says(PathNote::has_other) && !takes_tcp());
    reply({});
    return;
  }
  run_blocking([this, destination = destination_of(socket_.get()), is_first] { answer_offer(destination, is_first); },
               [this](const Error& failure) { reply(failure); });
}

void ServerHandshake::on_link_rejected(char byte) {
  note_probe_failure(PathFailure::silence);
  if (byte == kAnotherHello) {
    read_hello();
  } else {
    use_in_band_link("the client found that " + describe_broken_path());
  }
}

void ServerHandshake::reply(const Error& link_failure) {
  if (link_failure.code() == Errc::protocol_error) throw Error(link_failure);
  if (link_failure && reply_.why_no_link.empty()) throw Error(link_failure);  // it ran out of memory
  if (link_failure) {
    const std::string backend(core_->devices().provider_of(peer_.link->backend).name());
    link_failure_ = Error(link_failure.code(), "the server cannot use " + backend + ": " + link_failure.what());
  }

  if (reply_.link) {
    accept_offered_link();
  } else if (reply_.other_backend || reply_.path.has(PathNote::wants_another)) {
    write(encode(reply_));
    owes_reply_ = false;
    awaits_hello_since_ = std::chrono::steady_clock::now();
    read_hello();
  } else if (both_take_tcp()) {
    accept_in_band();
  } else if (link_failure && !takes_tcp()) {
    throw Error(link_failure_);
  } else if (peer_.link) {
    const bool is_local = core_->devices().provider_of(peer_.link->backend).is_local();
    throw Error(Errc::refused, std::string("the client requires ") + (is_local ? "shm, which" : "RDMA of a kind that") +
                                   " the server cannot use: " + reply_.why_no_link);
  } else {
    const bool takes_rdma = std::ranges::any_of(core_->devices().allowed_providers(), &Provider::is_rdma);
    throw Error(Errc::refused, std::string("the server requires ") + (takes_rdma ? "RDMA" : "shm") +
                                   ", which the client cannot use: " + in_quotes(peer_.why_no_link));
  }
}

void ServerHandshake::screen_client() {
  if (!listener_->is_open.load()) throw Error(Errc::refused, "the listener is closed");
  if (const auto& screen = listener_->options.screen) {
    if (const std::optional<std::string> reason = screen(peer_address_, peer_.data))
      throw Error(Errc::refused, *reason);
  }
}

void ServerHandshake::accept_in_band() {
  const Hello hello = std::exchange(reply_, {});
  std::string reason = peer_.link ? hello.why_no_link : "the peer says: " + in_quotes(peer_.why_no_link);
  if (!peer_.link && link_failure_) reason = link_failure_.what();
  if (!peer_.link && !path_.empty()) reason = "the client found that " + describe_broken_path();
  write(encode(hello));
  make_endpoint();
  use_in_band_link(prefers_tcp() ? "" : reason);
}

// The client sends its first packet as soon as it has the reply. So the reply waits until the data poller has the lane.
void ServerHandshake::accept_offered_link() {
  make_endpoint();
  const bool has_other = reply_.path.has(PathNote::has_other) || peer_.path.has(PathNote::has_other);
  const auto send_reply = [weak = weak_from_this(), bytes = encode(std::exchange(reply_, {}))] {
    const auto self = std::static_pointer_cast<ServerHandshake>(weak.lock());
    if (self && self->socket_) self->run([&] { self->write(bytes); });
  };
  use_offered_link({.has_alternative = both_take_tcp() || (has_path_search() && has_other)},
                   [background = core_->background, send_reply] { background.post(send_reply); });
}

// The endpoint of an earlier link takes the next link too.
void ServerHandshake::make_endpoint() {
  owes_reply_ = false;
  if (!is_half_open()) return;
  const auto endpoint = make_guarded<Endpoint>(core_, shard_, peer_address_, Handlers{}, end_half_open());
  const bool is_posted = endpoint->post([channel = shared_from_this(), timeout = core_->options.peer_timeout](
                                            Endpoint& self) { self.start(channel, timeout); });
  if (!is_posted) throw Error(Errc::stopped, "the server's poller has stopped");
  endpoint_ = endpoint;
}

// Returns the listener, which this object does not need any longer.
std::shared_ptr<const ListenerState> ServerHandshake::end_half_open() {
  timer_ = {};
  link_failure_ = {};
  const std::function<void()> on_half_open_end = std::exchange(on_half_open_end_, nullptr);
  on_half_open_end();
  return std::move(listener_);
}

void ServerHandshake::send_refusal(const Error& error) const {
  const std::string refusal = encode_refusal(error.what());
  ::send(socket_.get(), refusal.data(), refusal.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
}

// A client that leaves because this side could make no link for it has in effect been refused.
void ServerHandshake::give_up(const Error& cause) noexcept {
  if (!is_half_open()) {
    if (owes_reply_) unless_out_of_memory([&] { send_refusal(cause); });
    Handshake::give_up(cause);
    return;
  }
  const Error error = cause.code() == Errc::peer_lost && link_failure_ ? link_failure_ : cause;
  const std::shared_ptr<Handshake> self = weak_from_this().lock();  // ending the watch would destroy this object
  const bool is_foreign = hellos_read_ == 0 && !reader_.has_magic();
  const std::shared_ptr<const ListenerState> listener = end_half_open();
  unless_out_of_memory([&] {
    if (is_foreign && listener->is_open.load() && listener->options.on_foreign) {
      std::string bytes_read = reader_.received() + read_ahead_;
      core_->watcher().unwatch(socket_.get());
      listener->options.on_foreign({socket_.release(), std::move(bytes_read)});
      return;
    }
    // A client that says nothing and leaves is a port scan or a health check, and not worth a line in the log.
    if (error.code() != Errc::peer_lost) {
      core_->registry.note_refusal(error);
      log_traffic_warning("refused " + peer_address_ + ": " + error.what());
    }
    send_refusal(error);
  });
  hang_up();
}

}  // namespace cqpoll::detail
