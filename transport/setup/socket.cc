#include "transport/setup/socket.h"

#include <netdb.h>

#include <array>
#include <charconv>
#include <cstdint>
#include <cstring>
#include <memory>

#include "runtime/log.h"

namespace cqpoll::detail {
namespace {

struct HostAndPort {
  std::string host;
  std::string port;
};

HostAndPort split(std::string_view text) {
  const std::size_t colon = text.rfind(':');
  std::string_view host = text.substr(0, colon);
  const std::string_view port = colon == std::string_view::npos ? "" : text.substr(colon + 1);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);

  std::uint16_t number = 0;
  const auto parsed = std::from_chars(port.data(), port.data() + port.size(), number);
  const bool has_port = parsed.ec == std::errc() && parsed.ptr == port.data() + port.size();
  if (!has_port || host.empty() || host.find('\0') != std::string_view::npos ||
      (!bracketed && host.find(':') != std::string_view::npos)) {
    throw Error(Errc::invalid_option,
                quoted(text) + " is not an address; write HOST:PORT or [IPV6]:PORT, with a port up to 65535");
  }
  return {std::string(host), std::string(port)};
}

}  // namespace

std::string SocketAddress::to_string() const {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  ::getnameinfo(get(), size, host.data(), host.size(), port.data(), port.size(), NI_NUMERICHOST | NI_NUMERICSERV);
  const bool is_v6 = storage.ss_family == AF_INET6;
  return std::string(is_v6 ? "[" : "") + host.data() + (is_v6 ? "]:" : ":") + port.data();
}

std::vector<SocketAddress> resolve(std::string_view text) {
  const HostAndPort parts = split(text);
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = ::getaddrinfo(parts.host.c_str(), parts.port.c_str(), &hints, &found)) {
    throw Error(Errc::invalid_option, "cannot find the host " + quoted(parts.host) + ": " + ::gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)> list(found, ::freeaddrinfo);
  std::vector<SocketAddress> addresses;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    SocketAddress& address = addresses.emplace_back();
    address.size = entry->ai_addrlen;
    std::memcpy(address.get(), entry->ai_addr, address.size);
  }
  return addresses;
}

std::string peer_address_of(int socket) {
  SocketAddress peer;
  if (::getpeername(socket, peer.get(), &peer.size) != 0) return "a peer that has gone";
  return peer.storage.ss_family == AF_UNIX ? "a local peer" : peer.to_string();
}

UninheritedFd adopt_socket(int fd) {
  int type = 0;
  socklen_t size = sizeof(type);
  const int error = ::getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &size) == 0 ? 0 : errno;
  UninheritedFd socket([&] { return error != EBADF ? fd : -1; });
  if (type != SOCK_STREAM) {
    throw Error(Errc::invalid_option, "descriptor " + std::to_string(fd) + " is not a stream socket");
  }
  ::fcntl(fd, F_SETFD, FD_CLOEXEC);
  return socket;
}

UninheritedFd open_socket(const SocketAddress& address) {
  UninheritedFd socket(
      [&] { return ::socket(address.storage.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
  if (const int error = errno; !socket) throw system_failure("cannot open a socket", error);
  return socket;
}

UninheritedFd listen_on(std::string_view address, SocketAddress& bound) {
  int error = 0;
  for (const SocketAddress& candidate : resolve(address)) {
    UninheritedFd socket = open_socket(candidate);
    const int on = 1;
    ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
    if (::bind(socket.get(), candidate.get(), candidate.size) == 0 && ::listen(socket.get(), SOMAXCONN) == 0 &&
        ::getsockname(socket.get(), bound.get(), &bound.size) == 0) {
      return socket;
    }
    error = errno;
    // Another of the name's addresses will not do, because clients that use the name would reach the other server.
    if (error == EADDRINUSE) break;
  }
  const Error failure = system_failure("cannot listen on " + std::string(address), error);
  throw Error(failure.code(), failure.what() + std::string(error == EADDRINUSE ? "; choose another port, or 0" : ""));
}

}  // namespace cqpoll::detail
