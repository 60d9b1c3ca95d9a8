#include "transport/setup/handshake.h"

#include <sys/epoll.h>

#include "transport/backends/tcp/tcp_link.h"
#include "transport/lane/shard.h"
#include "transport/setup/transport_core.h"

namespace cqpoll::detail {
namespace {

Error hung_up() { return {Errc::peer_lost, "the peer hung up during the handshake; is it a cqpoll program?"}; }

}  // namespace

void ControlChannel::run(const std::function<void()>& step) noexcept {
  const std::shared_ptr<ControlChannel> self = weak_from_this().lock();
  try {
    step();
  } catch (const Error& error) {
    give_up(error);
  } catch (const std::bad_alloc&) {
    give_up(system_failure("cannot set up the connection", ENOMEM));
  }
}

void ControlChannel::run_when(std::uint32_t events, std::function<void()> step) {
  core_->reactor().watch(socket_.get(), events,
                         [self = shared_from_this(), step = std::move(step)] { self->run(step); });
}

void ControlChannel::read_hello() {
  std::optional<Hello> peer;
  while (!peer) {
    std::string bytes = read_ahead_.substr(0, reader_.bytes_wanted());
    read_ahead_.erase(0, bytes.size());
    if (bytes.empty()) {
      bytes.resize(reader_.bytes_wanted());
      const ssize_t count = ::recv(socket_.get(), bytes.data(), bytes.size(), MSG_DONTWAIT);
      if (count < 0 && errno == EAGAIN) return run_when(EPOLLIN, [this] { read_hello(); });
      if (count <= 0) throw hung_up();
      bytes.resize(static_cast<std::size_t>(count));
    }
    peer = reader_.feed(bytes);
  }
  if (!read_ahead_.empty()) throw Error(Errc::protocol_error, "the peer sent stray bytes after its hello");
  peer_ = std::move(*peer);
  has_had_a_hello_ = true;
  reader_ = {};
  on_hello();
}

// Every message here is far smaller than the buffer of an idle socket, so it goes whole or not at all.
void ControlChannel::write(std::string_view bytes) {
  if (::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT) !=
      static_cast<ssize_t>(bytes.size()))
    throw hung_up();
}

Hello ControlChannel::own_hello(const std::string& data) const {
  const TransportOptions& options = core_->options();
  return {.window = static_cast<std::uint16_t>(options.rq_size),
          .buffer_size = static_cast<std::uint32_t>(options.buffer_size),
          .max_message_size = options.max_message_size,
          .takes_tcp = core_->takes_tcp(),
          .data = data};
}

Error ControlChannel::make_link(Hello& hello, const std::vector<Backend>& kinds, const LinkOffer* peer) try {
  const Backend required = core_->options().backend;
  if (required == Backend::tcp) throw Error(Errc::refused, "it is set to use TCP only");
  if (required != Backend::automatic && kinds != std::vector{required}) {
    throw Error(Errc::refused, "it is set to use " + std::string(name_of(required)) + " only");
  }
  made_ = core_->devices().make_link(kinds, shard_.index(), shard_.poller(), peer);
  if (peer != nullptr) made_.link->connect(peer->address, peer_.buffer_size);
  hello.link = {made_.device->backend(), made_.device->id(), made_.link->local_address()};
  return {};
} catch (const Error& error) {
  made_ = {};
  if (error.code() == Errc::protocol_error) throw;
  hello.why_no_link = error.what();
  return error;
}

bool ControlChannel::may_fall_back() const { return core_->takes_tcp() && peer_.takes_tcp; }

void ControlChannel::attach(Path path, std::function<void()> then) {
  const auto endpoint = endpoint_.lock();
  auto step = [path = std::move(path), then = std::move(then)](Endpoint& self) mutable {
    self.attach(std::move(path));
    if (then) then();
  };
  if (!endpoint || !endpoint->post(std::move(step))) throw Error(Errc::stopped, "the connection's poller has stopped");
}

void ControlChannel::use_device(std::function<void()> then) {
  run_when(EPOLLIN, [this] { read_after_hello(); });
  attach({std::move(made_.link), std::move(made_.device), peer_, may_fall_back(), {}}, std::move(then));
}

void ControlChannel::use_tcp(const std::string& reason) {
  made_ = {};
  core_->reactor().unwatch(socket_.get());
  make_nonblocking(socket_.get());
  auto link = std::make_shared<TcpLink>(core_->tcp_queue(shard_.index()), std::move(socket_), core_->options());
  attach({std::move(link), nullptr, peer_, false, reason}, {});
}

void ControlChannel::fall_back(const std::string& reason) {
  if (!socket_) return;
  run([&] {
    if (!may_fall_back()) throw Error(Errc::device_failure, reason);
    write({&kFallBack, 1});
    use_tcp("the RDMA path does not work: " + reason);
  });
}

void ControlChannel::read_after_hello() {
  char byte = 0;
  const ssize_t count = ::recv(socket_.get(), &byte, 1, MSG_DONTWAIT);
  if (count < 0 && errno == EAGAIN) return;
  if (count > 0 && byte == kFallBack && is_server_ && may_fall_back())
    return use_tcp("the client found that the RDMA path does not work");
  if (count > 0) throw Error(Errc::protocol_error, "the peer sent stray bytes after its hello");
  hang_up();
  if (const auto endpoint = endpoint_.lock()) endpoint->post([](Endpoint& self) { self.on_hang_up(); });
}

void ControlChannel::give_up(const Error& error) noexcept {
  hang_up();
  if (const auto endpoint = endpoint_.lock()) {
    const Error named(error.code(), "connection to " + peer_address_ + " failed: " + error.what());
    endpoint->post([named](Endpoint& self) { self.fail(named); });
  }
}

void ControlChannel::hang_up() noexcept {
  const UninheritedFd closed = std::move(socket_);
  if (closed) core_->reactor().unwatch(closed.get());
}

}  // namespace cqpoll::detail
