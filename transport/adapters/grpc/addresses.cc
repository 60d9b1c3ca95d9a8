#include "transport/adapters/grpc/addresses.h"

#include <absl/strings/str_replace.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <cstring>
#include <memory>

namespace cqpoll::detail {
namespace {

// A copy, because a ResolvedAddress does not align its bytes.
template <class Address>
Address copy_as(const ResolvedAddress& address) {
  Address copy{};
  std::memcpy(&copy, address.address(), sizeof(copy));
  return copy;
}

ResolvedAddress unmapped(const ResolvedAddress& address) {
  const auto v6 = copy_as<sockaddr_in6>(address);
  if (v6.sin6_family != AF_INET6 || !IN6_IS_ADDR_V4MAPPED(&v6.sin6_addr)) return address;
  const sockaddr_in v4{.sin_family = AF_INET, .sin_port = v6.sin6_port, .sin_addr = {v6.sin6_addr.s6_addr32[3]}};
  return {reinterpret_cast<const sockaddr*>(&v4), sizeof(v4)};
}

ResolvedAddress ask_name(decltype(&::getsockname) ask, int socket) {
  sockaddr_storage storage{};
  socklen_t size = sizeof(storage);
  auto* name = reinterpret_cast<sockaddr*>(&storage);
  return ask(socket, name, &size) == 0 ? unmapped({name, size}) : ResolvedAddress();
}

}  // namespace

int family_of(const ResolvedAddress& address) { return copy_as<sockaddr>(address).sa_family; }

bool is_ip(const ResolvedAddress& address) { return family_of(address) == AF_INET || family_of(address) == AF_INET6; }

// Both families have the port in the same place.
int port_of(const ResolvedAddress& address) { return ntohs(copy_as<sockaddr_in>(address).sin_port); }

bool is_wildcard(const ResolvedAddress& address) {
  const std::string text = host_and_port_of(address);
  return text.starts_with("0.0.0.0:") || text.starts_with("[::]:");
}

std::string host_and_port_of(const ResolvedAddress& address) {
  const ResolvedAddress plain = unmapped(address);
  const auto aligned = copy_as<sockaddr_in6>(plain);
  std::array<char, NI_MAXHOST> host{};
  ::getnameinfo(reinterpret_cast<const sockaddr*>(&aligned), sizeof(aligned), host.data(), host.size(), nullptr, 0,
                NI_NUMERICHOST);
  const bool is_v6 = family_of(plain) == AF_INET6;
  return std::string(is_v6 ? "[" : "") + host.data() + (is_v6 ? "]:" : ":") + std::to_string(port_of(plain));
}

std::string uri_of(const ResolvedAddress& address) {
  const std::string text = host_and_port_of(address);
  if (!text.starts_with('[')) return "ipv4:" + text;
  return "ipv6:" + absl::StrReplaceAll(text, {{"[", "%5B"}, {"]", "%5D"}, {"%", "%25"}});
}

ResolvedAddress parse_address(std::string_view host_and_port) {
  const std::size_t colon = host_and_port.rfind(':');
  const std::string host = absl::StrReplaceAll(host_and_port.substr(0, colon), {{"[", ""}, {"]", ""}});
  const std::string port(host_and_port.substr(colon + 1));
  const addrinfo hints{.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (::getaddrinfo(host.c_str(), port.c_str(), &hints, &found) != 0) return {};
  const std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)> owner(found, ::freeaddrinfo);
  return unmapped({found->ai_addr, found->ai_addrlen});
}

ResolvedAddress socket_name(int socket) { return ask_name(::getsockname, socket); }

ResolvedAddress peer_name(int socket) { return ask_name(::getpeername, socket); }

}  // namespace cqpoll::detail
