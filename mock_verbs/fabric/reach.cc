#include "mock_verbs/fabric/reach.h"

#include <algorithm>
#include <bit>

namespace cqpoll::mock {
namespace {

Gid destination_of(const ibv_ah_attr& address) { return std::bit_cast<Gid>(address.grh.dgid); }

bool is_link_local(const Gid& gid) { return gid[0] == 0xfe && (gid[1] & 0xc0) == 0x80; }

}  // namespace

bool answers_to(const PortSpec& port, const ibv_ah_attr& address) {
  if (!port.ethernet && address.dlid != port.lid) return false;
  if (address.is_global == 0) return !port.ethernet;
  return std::ranges::any_of(
      port.gids, [&](const GidEntry& entry) { return entry.present() && entry.gid == destination_of(address); });
}

// The source GID decides whether the packet is RoCE v1 or v2, and a port takes only the versions of its own GIDs.
bool reaches(const PortSpec& from, const ibv_ah_attr& address, const PortSpec& to) {
  if (from.ethernet != to.ethernet || from.network != to.network || !answers_to(to, address)) return false;
  if (!from.ethernet) return true;
  const GidEntry& source = from.gids[address.grh.sgid_index];
  const auto takes_it = [&](const GidEntry& entry) {
    return entry.gid == destination_of(address) && entry.type == source.type;
  };
  return is_link_local(source.gid) == is_link_local(destination_of(address)) && std::ranges::any_of(to.gids, takes_it);
}

bool reaches(const Eid& from, const Eid& to, bool by_ctp) {
  using Kind = GidEntry::Kind;
  const auto has_path = [by_ctp](const DeviceSpec& device) { return by_ctp ? device.has_ctp : device.has_rtp; };
  if (!has_path(from.device) || !has_path(to.device) || from.device.is_bonding() != to.device.is_bonding() ||
      from.device.ports[0].network != to.device.ports[0].network || from.entry.kind != to.entry.kind) {
    return false;
  }
  if (from.entry.kind == Kind::any) return !by_ctp || from.entry.gid != to.entry.gid;
  if (&from.device == &to.device) return !by_ctp && from.entry.kind == Kind::port;
  return from.entry.kind == Kind::primary ? by_ctp : from.entry.cable == to.entry.cable;
}

bool has_neighbour(const Machine& machine, const PortSpec& from, const ibv_ah_attr& address) {
  const auto answers = [&](const PortSpec& port) { return port.network == from.network && answers_to(port, address); };
  return std::ranges::any_of(machine.devices,
                             [&](const auto& each) { return std::ranges::any_of(each.ports, answers); });
}

bool do_pkeys_match(std::uint16_t one, std::uint16_t other) {
  constexpr unsigned kFullMember = 0x8000;
  return ((one ^ other) & ~kFullMember) == 0 && (one & ~kFullMember) != 0 && ((one | other) & kFullMember) != 0;
}

}  // namespace cqpoll::mock
