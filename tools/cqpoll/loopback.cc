#include "tools/cqpoll/loopback.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>

#include <cstring>
#include <memory>

#include "transport/setup/socket.h"

namespace cqpoll::tool {

std::optional<std::string> loopback_address() {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) throw detail::system_failure("getifaddrs");
  const std::unique_ptr<ifaddrs, decltype(&::freeifaddrs)> list(first, ::freeifaddrs);
  for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
    const int family = each->ifa_addr != nullptr ? each->ifa_addr->sa_family : AF_UNSPEC;
    const bool is_usable = (each->ifa_flags & IFF_LOOPBACK) != 0 && (each->ifa_flags & IFF_UP) != 0;
    if (!is_usable || (family != AF_INET && family != AF_INET6)) continue;
    detail::SocketAddress address;
    address.size = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    std::memcpy(address.get(), each->ifa_addr, address.size);
    return address.to_string();
  }
  return std::nullopt;
}

}  // namespace cqpoll::tool
