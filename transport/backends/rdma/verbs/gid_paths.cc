#include "transport/backends/rdma/verbs/gid_paths.h"

#include <algorithm>
#include <bit>

#include "runtime/system.h"

namespace cqpoll::detail {
namespace {

// These are above any number of common bits.
constexpr int kOnTheSubnet = 256;
constexpr int kOnTheRoute = 512;

int common_bits(const IpAddress& one, const IpAddress& other) {
  const auto [here, there] = std::ranges::mismatch(one, other);
  const auto bits = static_cast<int>(8 * (here - one.begin()));
  return here == one.end() ? bits : bits + std::countl_zero(static_cast<std::uint8_t>(*here ^ *there));
}

bool is_on_subnet(const Gid& gid, const IpAddress& address) {
  return gid.prefix_bits && common_bits(gid.address, address) >= *gid.prefix_bits;
}

// Returns the address from which the kernel would send to `destination`. Connecting a UDP socket sends nothing.
std::optional<IpAddress> route_source_for(const IpAddress& destination) {
  constexpr in_port_t kRocePort = 4791;
  const sockaddr_in6 six{AF_INET6, htons(kRocePort), 0, std::bit_cast<in6_addr>(destination)};
  const sockaddr_in four{AF_INET, six.sin6_port, {six.sin6_addr.s6_addr32[3]}};
  const auto* to =
      is_ipv4(destination) ? reinterpret_cast<const sockaddr*>(&four) : reinterpret_cast<const sockaddr*>(&six);
  const UniqueFd socket(::socket(to->sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  sockaddr_storage from{};
  socklen_t size = sizeof(from);
  const bool has_route = socket &&
                         ::connect(socket.get(), to, is_ipv4(destination) ? sizeof(four) : sizeof(six)) == 0 &&
                         ::getsockname(socket.get(), reinterpret_cast<sockaddr*>(&from), &size) == 0;
  return has_route ? ip_address_of(reinterpret_cast<const sockaddr*>(&from)) : std::nullopt;
}

// A client knows only where its socket leads. That says nothing against InfiniBand, which is there only for RDMA.
void rank_for_socket(const Gid& gid, const Destination& destination, Path& path) {
  if (destination.own_ip == gid.address || gid.type == IBV_GID_TYPE_IB) {
    path.nearness = kOnTheRoute;
  } else if (destination.peer_ip && is_on_subnet(gid, *destination.peer_ip)) {
    path.nearness = kOnTheSubnet;
  }
}

// If no interface has the GID, its subnet is not known, and the whole bytes that it has in common with the peer's stand
// in for that. Such a GID is most likely another namespace's, so a routed GID of this one is better still.
void rank_for_offer(const Gid& gid, const IpAddress& peer, Path& path) {
  constexpr int kRouted = 17;
  const int bits = common_bits(gid.address, peer);
  const bool is_loopback = is_ipv4(gid.address) && gid.address[12] == IN_LOOPBACKNET;
  if (gid.type == IBV_GID_TYPE_IB) {
    path.match = bits >= 64 ? kOnTheSubnet : 0;
  } else if (is_on_subnet(gid, peer)) {
    path.match = kOnTheSubnet + gid.prefix_bits.value_or(0);
  } else if (gid.is_own() && !is_loopback) {
    path.match = kRouted;
    path.nearness = route_source_for(peer) == gid.address ? kOnTheRoute : bits;
  } else if (!is_link_local(peer)) {
    path.match = bits / 8;
    path.nearness = bits;
  }
}

}  // namespace

bool agrees_with(const Gid& own, const VerbsAddress& peer) {
  if (own.type == IBV_GID_TYPE_IB || !peer.has(VerbsAddress::ethernet)) {
    return own.type == IBV_GID_TYPE_IB && !peer.has(VerbsAddress::ethernet);
  }
  return is_ipv4(own.address) == is_ipv4(peer.gid) && is_link_local(own.address) == is_link_local(peer.gid) &&
         !peer.has(own.type == IBV_GID_TYPE_ROCE_V2 ? VerbsAddress::roce_v1 : VerbsAddress::roce_v2);
}

std::vector<Path> gid_paths(const ChosenPort& port, const Destination& destination) {
  std::optional<VerbsAddress> offer;
  if (!destination.link_address.empty()) offer = VerbsAddress::parse(destination.link_address);
  std::vector<Path> paths;
  for (const Gid& gid : port.gids) {
    if (offer && !agrees_with(gid, *offer)) continue;
    const bool is_local_roce = gid.type == IBV_GID_TYPE_ROCE_V1 || (port.is_ethernet() && is_link_local(gid.address));
    const bool is_usable_there = gid.is_own() || !port.gids.front().is_own();
    Path& path =
        paths.emplace_back(Path{.number = gid.index,
                                .address_index = gid.index,
                                .tier = is_local_roce || !is_usable_there ? Path::Tier::last_resort : Path::Tier::first,
                                .is_default = &gid == &port.gids.front()});
    if (offer) {
      rank_for_offer(gid, offer->gid, path);
    } else {
      rank_for_socket(gid, destination, path);
    }
  }
  if (paths.empty() && offer) {
    const bool is_same_layer = port.is_ethernet() == offer->has(VerbsAddress::ethernet);
    throw Error(Errc::refused,
                std::string(is_same_layer ? "none of its GIDs has the family, scope and RoCE version of the peer's"
                                          : "one side is on RoCE, and the other on InfiniBand") +
                    " (here GID " + nic::address_text(port.gids.front().address) + "; there " + offer->describe() +
                    ")");
  }
  std::ranges::stable_sort(paths, {},
                           [](const Path& each) { return std::tuple(each.tier, -each.match, -each.nearness); });
  return paths;
}

}  // namespace cqpoll::detail
