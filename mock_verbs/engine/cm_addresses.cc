#include "mock_verbs/engine/cm_addresses.h"

#include <ifaddrs.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <memory>

namespace cqpoll::mock {
namespace {

bool is_of_this_machine(const Gid& ip) {
  if (ip == loopback_of(AF_INET6) || (is_ipv4(ip) && ntohl(ipv4_of(ip)) >> 24 == IN_LOOPBACKNET)) return true;
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) return false;
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> list(first, ::freeifaddrs);
  for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
    const sa_family_t family = each->ifa_addr != nullptr ? each->ifa_addr->sa_family : AF_UNSPEC;
    if ((family == AF_INET || family == AF_INET6) && cm_address_of(*each->ifa_addr).ip == ip) return true;
  }
  return false;
}

// Fills in the device, port and GID index of the first port that has a GID for which `fits` is true. A port that is up
// is preferred to a port that is down.
template <class Fits>
bool find_gid(const Fabric& fabric, CmAddress& address, Fits fits) {
  CmAddress best = address;
  best.device = CmAddress::kAnyDevice;
  for (CmAddress each{address.family, address.ip, address.port, 0}; each.device < fabric.machine().device_count;
       ++each.device) {
    const DeviceSpec& device = fabric.machine().devices[each.device];
    if (device.api != Api::verbs || !device.openable || fabric.link_state().devices[each.device].removed.is_active()) {
      continue;
    }
    for (each.device_port = 1; each.device_port <= device.port_count; ++each.device_port) {
      const auto& gids = port_at(fabric, each).gids;
      // Search from the end to prefer RoCE v2, which is listed after v1.
      const auto found =
          std::find_if(gids.rbegin(), gids.rend(), [&](const GidEntry& gid) { return gid.present() && fits(gid.gid); });
      if (found == gids.rend()) continue;
      each.gid_index = static_cast<std::uint8_t>(gids.rend() - found - 1);
      if (best.device == CmAddress::kAnyDevice || (is_up(fabric, each) && !is_up(fabric, best))) best = each;
    }
  }
  if (best.device != CmAddress::kAnyDevice) address = best;
  return best.device != CmAddress::kAnyDevice;
}

}  // namespace

CmAddress cm_address_of(const sockaddr& address) {
  if (address.sa_family == AF_INET6) {
    sockaddr_in6 six{};
    std::memcpy(&six, &address, sizeof(six));
    return {AF_INET6, std::bit_cast<Gid>(six.sin6_addr), ntohs(six.sin6_port)};
  }
  if (address.sa_family != AF_INET) refuse(EAFNOSUPPORT, "only IPv4 and IPv6 addresses are supported");
  const auto four = std::bit_cast<sockaddr_in>(address);
  return {AF_INET, four.sin_addr.s_addr != INADDR_ANY ? gid_of_ipv4(four.sin_addr.s_addr) : Gid{},
          ntohs(four.sin_port)};
}

sockaddr_storage socket_address_of(const CmAddress& address) {
  const sockaddr_in four{AF_INET, htons(address.port), {ipv4_of(address.ip)}};
  const sockaddr_in6 six{AF_INET6, htons(address.port), 0, std::bit_cast<in6_addr>(address.ip)};
  sockaddr_storage storage{};
  if (address.family == AF_INET) std::memcpy(&storage, &four, sizeof(four));
  if (address.family == AF_INET6) std::memcpy(&storage, &six, sizeof(six));
  return storage;
}

Gid loopback_of(sa_family_t family) {
  return family == AF_INET ? gid_of_ipv4(htonl(INADDR_LOOPBACK)) : std::bit_cast<Gid>(in6addr_loopback);
}

bool find_device(const Fabric& fabric, CmAddress& address) {
  const Gid ip = address.ip;
  if (find_gid(fabric, address, [&](const Gid& gid) { return gid == ip; })) return true;
  if (!is_of_this_machine(ip)) return false;
  return find_gid(fabric, address, [&](const Gid& gid) { return is_ipv4(gid) == is_ipv4(ip); }) ||
         find_gid(fabric, address, [](const Gid&) { return true; });
}

const PortSpec& port_at(const Fabric& fabric, const CmAddress& address) {
  return fabric.machine().devices[address.device].ports[address.device_port - 1U];
}

bool is_up(const Fabric& fabric, const CmAddress& address) {
  return port_at(fabric, address).active && fabric.link_state().carries_packets(address.device, address.device_port);
}

ibv_ah_attr path_between(const Fabric& fabric, const CmAddress& own, const CmAddress& peer) {
  const PortSpec& far = port_at(fabric, peer);
  return {.grh = {.dgid = std::bit_cast<ibv_gid>(far.gids[peer.gid_index].gid),
                  .sgid_index = own.gid_index,
                  .hop_limit = 64},
          .dlid = far.lid,
          .is_global = far.ethernet ? std::uint8_t{1} : std::uint8_t{0},
          .port_num = own.device_port};
}

}  // namespace cqpoll::mock
