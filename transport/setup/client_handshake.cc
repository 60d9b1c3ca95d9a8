#include "transport/setup/client_handshake.h"

#include <sys/epoll.h>

#include "runtime/log.h"
#include "transport/setup/transport_core.h"

namespace cqpoll::detail {

Dialer::Dialer(std::shared_ptr<TransportCore> core, Shard& shard, const ConnectOptions& options,
               std::vector<SocketAddress> addresses)
    : ControlChannel(std::move(core), shard),
      data_(options.data),
      timeout_(options.timeout.value_or(core_->options().peer_timeout)),
      untried_(std::move(addresses)) {}

Dialer::Dialer(std::shared_ptr<TransportCore> core, Shard& shard, const ConnectOptions& options, UninheritedFd socket,
               std::string bytes_read)
    : Dialer(std::move(core), shard, options, {}) {
  socket_ = std::move(socket);
  read_ahead_ = std::move(bytes_read);
}

void Dialer::start(const std::shared_ptr<Endpoint>& endpoint) {
  endpoint_ = endpoint;
  peer_address_ = endpoint->peer_address();
  core_->call_later(timeout_, endpoint_, [waited = timeout_](Endpoint& late) { late.on_handshake_deadline(waited); });
  run([this] { socket_ ? say_hello() : dial_next(); });
}

void Dialer::dial_next() {
  while (!untried_.empty()) {
    const SocketAddress address = untried_.front();
    untried_.erase(untried_.begin());
    hang_up();
    try {
      socket_ = open_socket(address);
    } catch (const Error&) {
      if (untried_.empty()) throw;
      continue;  // a name may have an IPv6 address where the host has no IPv6
    }
    if (::connect(socket_.get(), address.get(), address.size) == 0 || errno == EINPROGRESS) {
      return run_when(EPOLLOUT, [this] { on_dialled(); });
    }
    dial_error_ = errno;
  }
  const std::error_code code(dial_error_, std::generic_category());
  throw Error(code, code.message() + (dial_error_ == ECONNREFUSED ? "; is a listener running there?" : ""));
}

void Dialer::on_dialled() {
  socklen_t size = sizeof(dial_error_);
  ::getsockopt(socket_.get(), SOL_SOCKET, SO_ERROR, &dial_error_, &size);
  if (dial_error_ != 0) return dial_next();
  if (SocketAddress peer; ::getpeername(socket_.get(), peer.get(), &peer.size) == 0) say_hello();  // or a spurious call
}

void Dialer::say_hello() {
  untried_ = std::vector<SocketAddress>();
  offer(kinds_allowed(core_->options()), true);
}

void Dialer::offer(const std::vector<Backend>& kinds, bool is_first) {
  Hello hello = own_hello(std::exchange(data_, {}));
  if (const Error error = make_link(hello, kinds, nullptr); error && !core_->takes_tcp()) throw Error(error);
  if (is_first && hello.link && kinds.size() > 1) hello.other_kind = kinds[hello.link->backend == kinds[0] ? 1 : 0];
  other_kind_ = hello.other_kind;
  why_no_link_ = hello.why_no_link;
  write(encode(hello));
  read_hello();
}

void Dialer::on_hello() {
  if (peer_.other_kind && peer_.other_kind == other_kind_) return offer({*other_kind_}, false);
  if (!peer_.link) {
    if (!core_->takes_tcp() || !peer_.takes_tcp)
      throw Error(Errc::protocol_error, "the peer chose a back end that was not offered");
    const bool was_asked_for = core_->options().backend == Backend::tcp;
    return use_tcp(was_asked_for           ? ""
                   : !why_no_link_.empty() ? why_no_link_
                                           : "the peer says: " + quoted(peer_.why_no_link));
  }
  if (!made_.link || made_.device->backend() != peer_.link->backend)
    throw Error(Errc::protocol_error, "the peer chose a back end that was not offered");
  try {
    made_.link->connect(peer_.link->address, peer_.buffer_size);
  } catch (const Error& error) {
    if (!core_->takes_tcp() || !peer_.takes_tcp || error.code() == Errc::protocol_error) throw;
    return fall_back(error.what());
  }
  use_device();
  // Soon enough to leave TCP its time.
  const std::chrono::milliseconds patience = std::min<std::chrono::milliseconds>(timeout_ / 2, std::chrono::seconds(3));
  core_->call_later(patience, endpoint_, [patience](Endpoint& late) {
    late.give_up_path("nothing came back through the device in " + std::to_string(patience.count()) +
                      " ms; check the GID and the route");
  });
}

}  // namespace cqpoll::detail
