#include "transport/control_channel.h"

#include <sys/epoll.h>

#include <array>

#include "runtime/log.h"
#include "transport/endpoint.h"
#include "transport/shard.h"
#include "transport/transport_core.h"

namespace cqpoll::detail {

void ControlChannel::dial(std::vector<SocketAddress> addresses, const std::shared_ptr<Endpoint>& endpoint) {
  endpoint_ = endpoint;
  peer_address_ = endpoint->peer_address();
  untried_ = std::move(addresses);
  start_deadline();
  run(&ControlChannel::dial_next);
}

void ControlChannel::answer(UninheritedFd socket, std::string peer_address, std::shared_ptr<Acceptor> acceptor) {
  socket_ = std::move(socket);
  peer_address_ = std::move(peer_address);
  acceptor_ = std::move(acceptor);
  start_deadline();
  run(&ControlChannel::read_hello);
}

void ControlChannel::run(Step step) noexcept {
  try {
    (this->*step)();
  } catch (const Error& error) {
    give_up(error);
  } catch (const std::bad_alloc&) {
    give_up(system_failure("cannot set up the connection", ENOMEM));
  }
}

void ControlChannel::run_when(std::uint32_t events, Step step) {
  core_->reactor().watch(socket_.get(), events, [self = shared_from_this(), step] { self->run(step); });
}

void ControlChannel::start_deadline() {
  core_->reactor().call_after(core_->options().peer_timeout, [weak = weak_from_this()] {
    const auto self = weak.lock();
    if (!self) return;
    if (const auto endpoint = self->endpoint_.lock()) {
      endpoint->post([](Endpoint& late) { late.on_handshake_deadline(); });
    } else {
      self->give_up(Error(Errc::timed_out, "no hello arrived within " + self->core_->describe_timeout()));
    }
  });
}

void ControlChannel::dial_next() {
  while (!untried_.empty()) {
    const SocketAddress address = untried_.front();
    untried_.erase(untried_.begin());
    close_socket();
    socket_ = open_socket(address);
    if (::connect(socket_.get(), address.get(), address.size) == 0 || errno == EINPROGRESS) {
      return run_when(EPOLLOUT, &ControlChannel::on_dialled);
    }
    dial_error_ = errno;
  }
  const std::error_code code(dial_error_, std::generic_category());
  throw Error(code, code.message() + (dial_error_ == ECONNREFUSED ? "; is a listener running there?" : ""));
}

void ControlChannel::on_dialled() {
  socklen_t size = sizeof(dial_error_);
  ::getsockopt(socket_.get(), SOL_SOCKET, SO_ERROR, &dial_error_, &size);
  if (dial_error_ != 0) return dial_next();
  if (SocketAddress peer; ::getpeername(socket_.get(), peer.get(), &peer.size) != 0) return;  // a spurious call
  link_ = shard_.queue().make_link();
  write(encode(core_->hello_for(*link_)));
  read_hello();
}

void ControlChannel::read_hello() {
  std::optional<Hello> peer;
  while (!peer) {
    std::array<char, 256> bytes{};
    const ssize_t count = ::recv(socket_.get(), bytes.data(), std::min(bytes.size(), reader_.bytes_wanted()), 0);
    if (count < 0 && errno == EAGAIN) return run_when(EPOLLIN, &ControlChannel::read_hello);
    if (count <= 0) throw Error(Errc::peer_lost, "the peer hung up during the handshake; is it a cqpoll program?");
    peer = reader_.feed({bytes.data(), static_cast<std::size_t>(count)});
  }
  if (const Backend own = core_->device().backend(); peer->backend != own) {
    throw Error(Errc::refused, "one side uses the " + std::string(name_of(own)) + " back end, and the other " +
                                   std::string(name_of(peer->backend)));
  }
  run_when(EPOLLIN, &ControlChannel::read_goodbye);
  if (acceptor_) return on_request(*peer);

  link_->connect(peer->link_address);
  if (const auto endpoint = endpoint_.lock()) {
    endpoint->post(
        [link = std::move(link_), hello = *peer](Endpoint& self) mutable { self.attach(std::move(link), hello); });
  }
}

// The reply waits until the poller knows the link, as the peer sends its first packet at once.
void ControlChannel::on_request(const Hello& peer) {
  std::shared_ptr<Link> link = shard_.queue().make_link();
  link->connect(peer.link_address);
  own_hello_ = encode(core_->hello_for(*link));
  const auto endpoint = make_guarded<Endpoint>(core_, shard_, peer_address_, Handlers{}, acceptor_);
  const bool posted = endpoint->post([link = std::move(link), peer, channel = weak_from_this(),
                                      background = core_->background()](Endpoint& self) mutable {
    self.enlist(channel);
    self.attach(std::move(link), peer);
    background.post([channel] {
      if (const auto open = channel.lock(); open && open->socket_) open->run(&ControlChannel::send_hello);
    });
  });
  if (!posted) throw Error(Errc::stopped, "the server's poller has stopped");
  endpoint_ = endpoint;
  acceptor_.reset();
}

void ControlChannel::send_hello() { write(std::exchange(own_hello_, {})); }

void ControlChannel::read_goodbye() {
  char byte = 0;
  const ssize_t count = ::recv(socket_.get(), &byte, 1, 0);
  if (count < 0 && errno == EAGAIN) return;
  if (count > 0 && byte != kGoodbye) throw Error(Errc::protocol_error, "the peer sent stray bytes after its hello");
  close_socket();
  if (const auto endpoint = endpoint_.lock()) {
    endpoint->post([said_goodbye = count > 0](Endpoint& self) { self.on_hang_up(said_goodbye); });
  }
}

// Every message here is far smaller than the buffer of a new socket, so it goes whole or not at all.
void ControlChannel::write(std::string_view bytes) {
  if (::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) != static_cast<ssize_t>(bytes.size())) {
    throw Error(Errc::peer_lost, "the peer hung up during the handshake; is it a cqpoll program?");
  }
}

void ControlChannel::give_up(const Error& error) noexcept {
  if (acceptor_) {
    // One that says nothing and leaves is a port scan or a health check.
    if (error.code() != Errc::peer_lost) log_warning("refused " + peer_address_ + ": " + error.what());
    const std::string refusal = encode_refusal(error.what());
    ::send(socket_.get(), refusal.data(), refusal.size(), MSG_NOSIGNAL);
  }
  close_socket();
  if (const auto endpoint = endpoint_.lock()) {
    const Error named(error.code(), "connection to " + peer_address_ + " failed: " + error.what());
    endpoint->post([named](Endpoint& self) { self.fail(named); });
  }
}

void ControlChannel::hang_up(bool say_goodbye) noexcept {
  if (say_goodbye && socket_) ::send(socket_.get(), &kGoodbye, 1, MSG_NOSIGNAL);
  close_socket();
}

void ControlChannel::close_socket() noexcept {
  if (socket_) core_->reactor().unwatch(socket_.get());
  socket_ = {};
}

}  // namespace cqpoll::detail
