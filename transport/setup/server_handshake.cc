#include "transport/setup/server_handshake.h"

#include "runtime/log.h"
#include "transport/setup/listener_core.h"
#include "transport/setup/transport_core.h"

namespace cqpoll::detail {

Answerer::Answerer(const std::shared_ptr<TransportCore>& core, std::shared_ptr<Acceptor> acceptor, std::uint64_t ticket)
    : ControlChannel(core, core->next_shard()), acceptor_(std::move(acceptor)), ticket_(ticket) {
  is_server_ = true;
}

void Answerer::start(UninheritedFd socket, std::string bytes_read) {
  socket_ = std::move(socket);
  read_ahead_ = std::move(bytes_read);
  peer_address_ = peer_address_of(socket_.get());
  const std::chrono::milliseconds timeout = core_->options().peer_timeout;
  core_->reactor().call_after(timeout, [weak = weak_from_this(), timeout] {
    const auto self = std::static_pointer_cast<Answerer>(weak.lock());
    if (self)
      self->turn_away(Error(Errc::timed_out, "no hello arrived within " + std::to_string(timeout.count()) + " ms"));
  });
  run([this] { read_hello(); });
}

void Answerer::turn_away(const Error& error) {
  if (acceptor_) give_up(error);
}

void Answerer::on_hello() {
  const bool is_first = !screened_data_;
  if (is_first) {
    if (const std::optional<std::string> reason = acceptor_->screen(peer_address_, peer_.data))
      throw Error(Errc::refused, *reason);
    screened_data_ = peer_.data;
  }
  peer_.data = *screened_data_;

  Hello hello = own_hello(acceptor_->data());
  const Error failure = peer_.link ? make_link(hello, {peer_.link->backend}, &*peer_.link) : Error();
  if (failure && is_first && peer_.other_kind &&
      core_->devices().usable_kind(peer_.link->backend) == peer_.other_kind) {
    hello.other_kind = peer_.other_kind;
    write(encode(hello));
    return read_hello();
  }
  if (failure && !hello.takes_tcp)
    throw Error(failure.code(),
                "the server cannot use " + std::string(name_of(peer_.link->backend)) + ": " + failure.what());
  screened_data_.reset();
  if (!hello.link && !(hello.takes_tcp && peer_.takes_tcp)) {
    throw Error(Errc::refused,
                peer_.link ? "the client requires RDMA of a kind that the server cannot use: " + hello.why_no_link
                           : "the server requires RDMA, which the client cannot use: " + quoted(peer_.why_no_link));
  }

  if (!hello.link) {
    write(encode(hello));
    make_endpoint(std::move(acceptor_));
    const bool was_asked_for = core_->options().backend == Backend::tcp;
    return use_tcp(was_asked_for ? "" : peer_.link ? hello.why_no_link : "the peer says: " + quoted(peer_.why_no_link));
  }
  // The reply waits until the poller knows the link, as the peer sends its first packet at once.
  make_endpoint(std::move(acceptor_));
  use_device([weak = weak_from_this(), background = core_->background(), reply = encode(hello)] {
    background.post([weak, reply] {
      const auto self = std::static_pointer_cast<Answerer>(weak.lock());
      if (self && self->socket_) self->run([&] { self->write(reply); });
    });
  });
}

void Answerer::make_endpoint(std::shared_ptr<Acceptor> acceptor) {
  acceptor->forget_caller(ticket_);
  const auto endpoint = make_guarded<Endpoint>(core_, shard_, peer_address_, Handlers{}, std::move(acceptor));
  if (!endpoint->post([channel = weak_from_this()](Endpoint& self) { self.enlist(channel); })) {
    throw Error(Errc::stopped, "the server's poller has stopped");
  }
  endpoint_ = endpoint;
  const std::chrono::milliseconds timeout = core_->options().peer_timeout;
  core_->call_later(timeout, endpoint_, [timeout](Endpoint& late) { late.on_handshake_deadline(timeout); });
}

void Answerer::give_up(const Error& error) noexcept {
  const std::shared_ptr<Acceptor> acceptor = std::move(acceptor_);
  if (!acceptor) return ControlChannel::give_up(error);
  const std::shared_ptr<ControlChannel> self = weak_from_this().lock();
  acceptor->forget_caller(ticket_);
  if (!has_had_a_hello_ && !reader_.is_ours() && acceptor->takes_foreigners()) {
    core_->reactor().unwatch(socket_.get());
    return acceptor->hand_back({socket_.release(), reader_.received() + read_ahead_});
  }
  // One that says nothing and leaves is a port scan or a health check.
  if (error.code() != Errc::peer_lost) log_traffic_warning("refused " + peer_address_ + ": " + error.what());
  const std::string refusal = encode_refusal(error.what());
  ::send(socket_.get(), refusal.data(), refusal.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
  hang_up();
}

}  // namespace cqpoll::detail
