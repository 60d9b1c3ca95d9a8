#pragma once

#include <netinet/in.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string_view>

namespace cqpoll::detail {

// An IPv6 address, or an IPv4 address in its IPv4-mapped form, as in a GID.
using IpAddress = std::array<std::uint8_t, 16>;

// Returns nothing for null, and for an address of another family.
inline std::optional<IpAddress> ip_address_of(const sockaddr* address) {
  IpAddress ip{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};
  const auto* bytes = reinterpret_cast<const char*>(address);
  if (address != nullptr && address->sa_family == AF_INET) {
    std::memcpy(&ip[12], bytes + offsetof(sockaddr_in, sin_addr), sizeof(in_addr));
  } else if (address != nullptr && address->sa_family == AF_INET6) {
    std::memcpy(ip.data(), bytes + offsetof(sockaddr_in6, sin6_addr), sizeof(in6_addr));
  } else {
    return std::nullopt;
  }
  return ip;
}

// What is known of a peer when a path to it is chosen.
struct Destination {
  bool is_this_host() const { return own_ip == peer_ip; }

  // The two ends of the socket that carries the hellos; so `own_ip` is where the kernel's route to the peer begins.
  // Both are empty if that is not an IP socket.
  std::optional<IpAddress> own_ip;
  std::optional<IpAddress> peer_ip;
  std::string_view link_address;  // of the link that the peer has offered; empty on a client, which offers first
};

// One way out of a device: a GID, or on URMA a type of path.
struct Path {
  enum class Tier : std::uint8_t {
    first,
    second,       // it is tried when the first tier has failed
    last_resort,  // it is tried only if the peer has nothing that matches the device's other paths
  };

  unsigned number = 0;         // the device's own name for the path
  unsigned address_index = 0;  // of the GID or EID
  Tier tier = Tier::first;
  // Whether the path gets there: higher if it is more likely to reach the offered link. Spreading respects it.
  int match = 0;
  // Which of the paths that get there is best: higher if it is nearer to the peer. Spreading over devices ignores it.
  int nearness = 0;
  // A release without the path search takes this path of the device, whoever the peer is.
  bool is_default = false;
};

}  // namespace cqpoll::detail
