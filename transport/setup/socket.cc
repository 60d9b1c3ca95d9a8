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
                in_quotes(text) + " is not an address; write HOST:PORT or [IPV6]:PORT, with a port up to 65535");
  }
  return {std::string(host), std::string(port)};
}

// Returns 0 or getaddrinfo()'s error.
int find_addresses(const HostAndPort& parts, int flags, std::vector<SocketAddress>& addresses) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV | flags, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = ::getaddrinfo(parts.host.c_str(), parts.port.c_str(), &hints, &found)) return error;
  const std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)> list(found, ::freeaddrinfo);
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    SocketAddress& address = addresses.emplace_back();
    address.size = entry->ai_addrlen;
    std::memcpy(address.get(), entry->ai_addr, address.size);
  }
  return 0;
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
  std::vector<SocketAddress> addresses;
  reserve_standard_descriptors();
  if (const int error = find_addresses(parts, 0, addresses)) {
    throw Error(Errc::invalid_option, "cannot find the host " + in_quotes(parts.host) + ": " + ::gai_strerror(error));
  }
  return addresses;
}

std::vector<SocketAddress> parse_numeric(std::string_view text) {
  std::vector<SocketAddress> addresses;
  find_addresses(split(text), AI_NUMERICHOST, addresses);
  return addresses;
}

bool reset_if_connected_to_itself(int socket) noexcept {
  SocketAddress own;
  SocketAddress peer;
  if (::getsockname(socket, own.get(), &own.size) != 0 || ::getpeername(socket, peer.get(), &peer.size) != 0)
    return false;
  if (own.storage.ss_family == AF_UNIX || std::memcmp(own.get(), peer.get(), own.size) != 0) return false;
  const linger no_time_wait{1, 0};
  ::setsockopt(socket, SOL_SOCKET, SO_LINGER, &no_time_wait, sizeof(no_time_wait));
  return true;
}

std::string peer_address_of(int socket) {
  SocketAddress peer;
  if (::getpeername(socket, peer.get(), &peer.size) != 0) return "a peer that has gone";
  return peer.storage.ss_family == AF_UNIX ? "a local peer" : peer.to_string();
}

std::string local_address_of(int socket) {
  SocketAddress own;
  return ::getsockname(socket, own.get(), &own.size) != 0 || own.storage.ss_family == AF_UNIX ? "" : own.to_string();
}

Destination destination_of(int socket) noexcept {
  SocketAddress own;
  SocketAddress peer;
  if (::getsockname(socket, own.get(), &own.size) != 0 || ::getpeername(socket, peer.get(), &peer.size) != 0) return {};
  return {ip_address_of(own.get()), ip_address_of(peer.get())};
}

UninheritedFd adopt_socket(int fd) {
  int type = 0;
  socklen_t size = sizeof(type);
  const int error = ::getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &size) == 0 ? 0 : errno;
  UninheritedFd socket([&] { return error != EBADF ? fd : -1; });
  if (type != SOCK_STREAM) {
    throw Error(Errc::invalid_option, "descriptor " + std::to_string(fd) + " is not a stream socket");
  }
  if (reset_if_connected_to_itself(fd)) {
    throw Error(std::make_error_code(std::errc::connection_refused),
                "descriptor " + std::to_string(fd) + " is connected to itself; is a listener running there?");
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

UninheritedFd listen_on(std::string_view address, bool reuse_port, SocketAddress& bound) {
  int error = 0;
  for (const SocketAddress& candidate : resolve(address)) {
    UninheritedFd socket = open_socket(candidate);
    const int on = 1;
    ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
    if (reuse_port) ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEPORT, &on, sizeof(on));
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
