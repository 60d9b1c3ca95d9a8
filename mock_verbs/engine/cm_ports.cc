#include "mock_verbs/engine/cm_ports.h"

#include <algorithm>
#include <string_view>

#include "mock_verbs/engine/cm_addresses.h"

namespace cqpoll::mock {
namespace {

constexpr std::uint32_t kFirstFreePort = 32768;
constexpr std::uint32_t kFreePorts = 28232;
constexpr unsigned kIpv4 = 1;
constexpr unsigned kIpv6 = 2;

}  // namespace

CmPorts::CmPorts(const Fabric& fabric, std::uint32_t own_slot)
    : fabric_(fabric),
      own_slot_(own_slot),
      memory_(fabric.map_common_area(sizeof(Table))),
      table_(*static_cast<Table*>(memory_.get())) {}

CmPorts::Claim CmPorts::claim_of(const CmAddress& address, bool ipv6_only) const {
  constexpr std::uint32_t kHashes = (1U << 22) - 1;
  const std::size_t hash =
      std::hash<std::string_view>()({reinterpret_cast<const char*>(address.ip.data()), sizeof(Gid)});
  const bool is_four = address.family == AF_INET || is_ipv4(address.ip);
  unsigned families = kIpv6;
  if (is_four) {
    families = kIpv4;
  } else if (is_any(address) && !ipv6_only) {
    families = kIpv4 | kIpv6;
  }
  return {fabric_.slot(own_slot_).incarnation.load(), own_slot_ & 0xff, families & 3,
          (is_any(address) ? 0 : 1 + hash % kHashes) & kHashes};
}

bool CmPorts::is_live(Claim claim) const {
  return claim.incarnation != 0 && fabric_.slot(claim.slot).incarnation.load() == claim.incarnation;
}

bool CmPorts::overlap(Claim held, Claim wanted) const {
  return is_live(held) && (held.families & wanted.families) != 0 &&
         (held.address_hash == wanted.address_hash || held.address_hash == 0 || wanted.address_hash == 0);
}

// Publishes the claim first and looks for conflicts afterwards. So if two processes claim at once, at least one of them
// sees the other's claim and withdraws.
CmPorts::Lease CmPorts::try_claim(Claims& claims, Claim wanted) {
  for (std::atomic<Claim>& place : claims) {
    Claim seen = place.load();
    if (is_live(seen) || !place.compare_exchange_strong(seen, wanted)) continue;
    Lease lease(&place);
    const auto conflicts = [&](const std::atomic<Claim>& other) {
      return &other != &place && overlap(other.load(), wanted);
    };
    return std::ranges::any_of(claims, conflicts) ? nullptr : std::move(lease);
  }
  return nullptr;
}

CmPorts::Lease CmPorts::claim(bool for_datagrams, CmAddress& address, bool ipv6_only) {
  for (std::uint32_t tries = address.port != 0 ? 1 : kFreePorts; tries > 0; --tries) {
    const std::uint32_t port = address.port != 0 ? address.port : kFirstFreePort + table_.ports_given++ % kFreePorts;
    if (Lease lease = try_claim(table_.spaces[for_datagrams ? 1 : 0][port], claim_of(address, ipv6_only))) {
      address.port = static_cast<std::uint16_t>(port);
      return lease;
    }
  }
  // As in Linux, a clash with a wildcard address gives a different error from a clash with the same address.
  const Claim wanted = claim_of(address, ipv6_only);
  const auto is_the_same = [&](const std::atomic<Claim>& place) {
    return is_live(place.load()) && place.load().address_hash == wanted.address_hash;
  };
  const bool is_in_use =
      !is_any(address) && std::ranges::any_of(table_.spaces[for_datagrams ? 1 : 0][address.port], is_the_same);
  refuse(is_in_use ? EADDRINUSE : EADDRNOTAVAIL, "the port is taken on this fabric");
}

std::optional<CmCommId> CmPorts::holder_of(bool for_datagrams, const CmAddress& address) const {
  for (const std::atomic<Claim>& place : table_.spaces[for_datagrams ? 1 : 0][address.port]) {
    if (const Claim held = place.load(); overlap(held, claim_of(address, true))) {
      return CmCommId{static_cast<std::uint32_t>(held.slot), static_cast<std::uint32_t>(held.incarnation)};
    }
  }
  return std::nullopt;
}

}  // namespace cqpoll::mock
