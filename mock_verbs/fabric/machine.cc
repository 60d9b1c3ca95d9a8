#include "mock_verbs/fabric/machine.h"

#include <arpa/inet.h>
#include <endian.h>

#include <algorithm>
#include <cstdio>
#include <cstring>

namespace cqpoll::mock {

Gid gid_of_ipv4(std::uint32_t address) {
  Gid gid{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};
  std::memcpy(&gid[12], &address, sizeof(address));
  return gid;
}

std::uint32_t ipv4_of(const Gid& gid) {
  std::uint32_t address = 0;
  std::memcpy(&address, &gid[12], sizeof(address));
  return address;
}

std::string text_of(const Gid& gid) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  return ::inet_ntop(AF_INET6, gid.data(), text.data(), text.size());
}

// The leading 02 marks a locally administered identifier, so the GUID cannot be mistaken for a real vendor's.
std::uint64_t guid_of_device(std::uint32_t index) { return 0x0263'71ff'fe00'0000 + (std::uint64_t{index} << 8); }

void fill_default_pci_path(DeviceSpec& device, std::uint32_t index) {
  const std::uint32_t bus = index + 1;
  std::snprintf(device.pci_path.data(), device.pci_path.size(), "pci6371:00/6371:00:%02x.0/6371:%02x:00.0", bus, bus);
}

void fill_default_gids(DeviceSpec& device, std::uint32_t port_number) {
  PortSpec& port = device.ports[port_number - 1];
  const ibv_gid_type type = port.ethernet ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_IB;
  const std::uint64_t interface_id = htobe64(device.guid + port_number);
  port.gids[0] = {{0xfe, 0x80}, type};
  std::memcpy(&port.gids[0].gid[8], &interface_id, sizeof(interface_id));
  if (device.is_bonding()) {
    port.gids[0].kind = GidEntry::Kind::primary;
  } else if (device.quirks.has_kinds_of_eid) {
    port.gids[0].kind = GidEntry::Kind::primary;
    port.gids[1] = {port.gids[0].gid, type, GidEntry::Kind::port, 1};
    port.gids[1].gid.back() |= 0x80;
  } else if (device.api == Api::urma) {
    std::swap(port.gids[0], port.gids[2]);
  } else if (port.ethernet) {
    port.gids[1] = {gid_of_ipv4(htobe32(0x7f00'0001)), type};
  }
}

}  // namespace cqpoll::mock
