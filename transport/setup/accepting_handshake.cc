#include "transport/setup/accepting_handshake.h"

#include "runtime/log.h"

namespace cqpoll::detail {

void AcceptingHandshake::start(UninheritedFd socket, std::string bytes_read) noexcept {
  socket_ = std::move(socket);
  read_ahead_ = std::move(bytes_read);
  run([this] {
    peer_address_ = peer_address_of(socket_.get());
    start_deadline();
    read_first_bytes();
  });
}

void AcceptingHandshake::start_deadline() {
  const std::chrono::milliseconds timeout = core_->options.peer_timeout;
  timer_ = core_->timers().start(timeout, [this, weak = weak_from_this(), timeout](std::error_code stopped) {
    const std::shared_ptr<Handshake> self = stopped ? nullptr : weak.lock();
    if (!self) return;
    const char* stage = awaits_hello() ? "no hello arrived" : "the server could not make a link";
    refuse(Error(Errc::timed_out, stage + (" within " + std::to_string(timeout.count()) + " ms")));
  });
}

void AcceptingHandshake::refuse(const Error& error) {
  if (is_half_open()) give_up(error);
}

void AcceptingHandshake::screen_client() {
  if (!origin_.listener->is_open.load()) throw Error(Errc::refused, "the listener is closed");
  if (const auto& screen = listen_options().screen) {
    if (const std::optional<std::string> reason = screen(peer_address_, peer_.data))
      throw Error(Errc::refused, *reason);
  }
}

void AcceptingHandshake::make_endpoint() {
  owes_reply_ = false;
  if (!is_half_open()) return;
  const auto endpoint =
      make_guarded<Endpoint>(core_, shard_, peer_address_, Handlers{}, end_half_open().listener, foreign_wire_);
  const bool is_posted = endpoint->post([channel = shared_from_this(), timeout = core_->options.peer_timeout](
                                            Endpoint& self) { self.start(channel, timeout); });
  if (!is_posted) throw Error(Errc::stopped, "the server's poller has stopped");
  endpoint_ = endpoint;
}

AcceptingHandshake::Origin AcceptingHandshake::end_half_open() {
  timer_ = {};
  Origin origin = std::exchange(origin_, {});
  origin.on_half_open_end();
  return origin;
}

// Returns false, and keeps the socket, unless the client is foreign and somebody takes such clients.
bool AcceptingHandshake::hand_over_foreign_client(const Origin& origin) {
  std::optional<std::string> bytes_read = foreign_bytes();
  if (!bytes_read || !origin.listener->is_open.load()) return false;
  *bytes_read += read_ahead_;
  core_->watcher().unwatch(socket_.get());
  if (origin.try_other_wire && origin.try_other_wire(socket_, *bytes_read)) return true;
  const auto& on_foreign = origin.listener->options.on_foreign;
  if (on_foreign) on_foreign({socket_.release(), std::move(*bytes_read)});
  return !socket_;
}

void AcceptingHandshake::give_up(const Error& error) noexcept {
  if (!is_half_open()) {
    if (owes_reply_) unless_out_of_memory([&] { send_refusal(error); });
    Handshake::give_up(error);
    return;
  }
  const std::shared_ptr<Handshake> self = share();  // ending the watch would destroy this object
  const Origin origin = end_half_open();
  unless_out_of_memory([&] {
    if (hand_over_foreign_client(origin)) return;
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
