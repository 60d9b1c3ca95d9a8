#pragma once

#include <sys/socket.h>

#include <string>
#include <string_view>
#include <vector>

#include "runtime/system.h"
#include "runtime/uninherited_fd.h"

namespace cqpoll::detail {

struct SocketAddress {
  sockaddr_storage storage{};
  socklen_t size = sizeof(storage);

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
  std::string to_string() const;
};

// "HOST:PORT" or "[IPV6]:PORT". Blocks while a name is looked up. Never returns none; throws Error.
std::vector<SocketAddress> resolve(std::string_view text);

// "HOST:PORT", or a few words if it has none.
std::string peer_address_of(int socket);

// Takes over a socket of the host's. Throws Error, having closed it, unless it is a stream socket.
UninheritedFd adopt_socket(int fd);

// Non-blocking TCP sockets. Both throw Error.
UninheritedFd open_socket(const SocketAddress& address);
UninheritedFd listen_on(std::string_view address, SocketAddress& bound);

}  // namespace cqpoll::detail
