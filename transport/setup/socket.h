#pragma once

#include <sys/socket.h>

#include <string>
#include <string_view>
#include <vector>

#include "runtime/process.h"
#include "runtime/system.h"
#include "transport/backend_api/path.h"

namespace cqpoll::detail {

struct SocketAddress {
  sockaddr_storage storage{};
  socklen_t size = sizeof(storage);

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
  std::string to_string() const;
};

// Takes "HOST:PORT" or "[IPV6]:PORT", and blocks while a name is looked up. Throws Error in place of returning no
// address.
std::vector<SocketAddress> resolve(std::string_view text);

// Like resolve(), but never blocks. Returns nothing if the host is a name.
std::vector<SocketAddress> parse_numeric(std::string_view text);

// A socket that connects to an unused port of its own host may be given that very port, and is then connected to
// itself. Returns whether that has happened, and then makes closing the socket free the port at once.
bool reset_if_connected_to_itself(int socket) noexcept;

// Returns "HOST:PORT", or a short description if the peer has no such address.
std::string peer_address_of(int socket);
// Returns "HOST:PORT", or nothing if the socket has no such address.
std::string local_address_of(int socket);

// Its `link_address` is empty.
Destination destination_of(int socket) noexcept;

// Takes over a descriptor from the host. Unless it is a stream socket with a peer other than itself, this closes it and
// throws Error.
UninheritedFd adopt_socket(int fd);

// Both make a non-blocking TCP socket, and throw Error.
UninheritedFd open_socket(const SocketAddress& address);
UninheritedFd listen_on(std::string_view address, bool reuse_port, SocketAddress& bound);

}  // namespace cqpoll::detail
