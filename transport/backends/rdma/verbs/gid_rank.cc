#include "transport/backends/rdma/verbs/gid_rank.h"

#include <ifaddrs.h>
#include <netinet/in.h>

#include <memory>

#include "transport/wire/packet.h"

namespace cqpoll::detail {
namespace {

// Whether an interface of this network namespace has the address. In a container the GID table also holds the addresses
// of other namespaces, which this process cannot use.
bool is_own_address(const in6_addr& address) {
  ifaddrs* found = nullptr;
  if (::getifaddrs(&found) != 0) return false;
  const std::unique_ptr<ifaddrs, decltype(&::freeifaddrs)> list(found, ::freeifaddrs);
  for (const ifaddrs* each = found; each != nullptr; each = each->ifa_next) {
    const int family = each->ifa_addr != nullptr ? each->ifa_addr->sa_family : AF_UNSPEC;
    if (family == AF_INET && IN6_IS_ADDR_V4MAPPED(&address)) {
      if (load<sockaddr_in>(each->ifa_addr).sin_addr.s_addr == address.s6_addr32[3]) return true;
    } else if (family == AF_INET6) {
      if (const auto own = load<sockaddr_in6>(each->ifa_addr); IN6_ARE_ADDR_EQUAL(&own.sin6_addr, &address)) {
        return true;
      }
    }
  }
  return false;
}

}  // namespace

GidRank::GidRank(const ibv_gid_entry& entry) : is_v2(entry.gid_type == IBV_GID_TYPE_ROCE_V2) {
  const auto address = load<in6_addr>(entry.gid.raw);
  is_v4 = IN6_IS_ADDR_V4MAPPED(&address);
  const bool is_link_local =
      is_v4 ? entry.gid.raw[12] == 169 && entry.gid.raw[13] == 254 : IN6_IS_ADDR_LINKLOCAL(&address);
  is_routable = !is_link_local;
  is_own = is_routable && is_own_address(address);
}

std::string GidRank::describe() const {
  return std::string(is_routable ? "routable" : "link-local") + (is_own ? ", an address of this host" : "") +
         (is_v2 ? ", RoCE v2" : ", RoCE v1") + (is_v4 ? ", IPv4" : ", IPv6");
}

}  // namespace cqpoll::detail
