#include "cqpoll/transport.h"
#include "transport/setup/listener_core.h"

namespace cqpoll {

Listener& Listener::operator=(Listener&& other) noexcept {
  Listener replaced(std::move(other));
  core_.swap(replaced.core_);
  return *this;
}

Listener::~Listener() { close(); }

void Listener::close() const noexcept {
  // A copy, because a hook that this call destroys may own the Listener.
  if (const std::shared_ptr<detail::ListenerCore> core = core_) core->release({});
}

bool Listener::is_open() const noexcept { return core_ && core_->is_open(); }

std::shared_ptr<detail::Resource> resource_of(const Listener& handle) { return handle.core_; }

void Listener::adopt(OpenSocket socket) const {
  if (!core_) {
    detail::adopt_socket(socket.fd);  // the socket is ours now, and this closes it
    throw Error(Errc::closed, "cannot adopt a socket: the listener is empty");
  }
  core_->adopt(std::move(socket));
}

std::string Listener::address() const { return core_ ? core_->address() : ""; }

}  // namespace cqpoll
