#include "transport/backends/rdma/urma/urma_paths.h"

#include <algorithm>

#include "runtime/log.h"
#include "transport/backends/rdma/urma/urma_address.h"

namespace cqpoll::detail {
namespace {

using Mode = UrmaSettings::Mode;

// RC is reliable only over RTP.
unsigned preferred_kind(const UrmaContext& context, bool is_ctp) {
  const Mode mode = context.options().urma.mode;
  const bool has_rc = (context.caps().trans_mode & URMA_TM_RC) != 0;
  const bool is_rm = mode == Mode::rm || (mode == Mode::automatic && (is_ctp || !has_rc));
  return (is_rm ? unsigned{UrmaAddress::rm} : 0U) | (is_ctp ? unsigned{UrmaAddress::ctp} : 0U);
}

// The hosts of a cluster are set up alike, so the EID with the peer's index is most likely of the same kind.
Path path_for_offer(const UrmaContext& context, const UrmaAddress& peer) {
  const std::uint32_t index = context.get()->eid_index;
  const bool is_loopback = std::ranges::equal(peer.eid, context.get()->eid.raw);
  const char* obstacle = nullptr;
  if (context.is_bonding() != ((peer.flags & UrmaAddress::bonding) != 0)) {
    obstacle = "only one of the two is a bonding device";
  } else if (!priority_for(context, peer.kind())) {
    obstacle = "the two URMA devices differ in mode (RC or RM) or in path (RTP or CTP)";
  } else if (is_loopback && (peer.flags & UrmaAddress::ctp) != 0) {
    obstacle = "CTP does not lead from an EID to itself";
  } else {
    return {
        .number = peer.kind(), .address_index = index, .match = is_loopback ? 2 : int{peer.eid_ordinal == index + 1}};
  }
  throw context.errors().make(Errc::refused, obstacle + (" (here EID " + nic::address_text(context.get()->eid.raw)) +
                                                 "; there " + peer.describe() + ")");
}

}  // namespace

// A bonding device at I/O-die level has only a primary EID, which carries only CTP.
std::optional<std::uint8_t> priority_for(const UrmaContext& context, unsigned kind) {
  const UrmaSettings& wanted = context.options().urma;
  const bool is_ctp = (kind & UrmaAddress::ctp) != 0;
  const bool is_rm = (kind & UrmaAddress::rm) != 0;
  if (wanted.path == (is_ctp ? UrmaSettings::Path::rtp : UrmaSettings::Path::ctp) ||
      wanted.mode == (is_rm ? Mode::rc : Mode::rm) || (context.is_bonding() && !is_ctp) ||
      (context.caps().trans_mode & (is_rm ? URMA_TM_RM : URMA_TM_RC)) == 0) {
    return std::nullopt;
  }
  const std::span priorities(context.caps().priority_info);
  if (std::ranges::all_of(priorities, [](const auto& each) { return each.tp_type.value == 0; })) {
    constexpr unsigned kUsual = 15;  // for a device that lists no priorities
    const bool is_assumed = is_ctp == (context.is_bonding() || wanted.path == UrmaSettings::Path::ctp);
    return is_assumed ? std::optional(static_cast<std::uint8_t>(wanted.priority.value_or(kUsual))) : std::nullopt;
  }
  for (unsigned priority = 0; priority < priorities.size(); ++priority) {
    const auto& info = priorities[priority];
    if ((is_ctp ? info.tp_type.bs.ctp : info.tp_type.bs.rtp) != 0 && wanted.priority.value_or(priority) == priority &&
        context.options().fabric.service_level.value_or(info.SL) == info.SL) {
      return static_cast<std::uint8_t>(priority);
    }
  }
  return std::nullopt;
}

// RTP reaches only the same device and the neighbour on a cable. CTP reaches a whole cluster, but not the same device.
// A bonding device is the nearest to another host, because it knows which EID is the primary one.
std::vector<Path> urma_paths(const UrmaContext& context, const Destination& destination) {
  if (!destination.link_address.empty()) {
    return {path_for_offer(context, UrmaAddress::parse(context.errors(), destination.link_address))};
  }
  const bool has_rtp = priority_for(context, preferred_kind(context, false)).has_value();
  std::vector<Path> paths;
  for (const bool is_ctp : {!destination.is_this_host(), destination.is_this_host()}) {
    if (!priority_for(context, preferred_kind(context, is_ctp))) continue;
    paths.push_back({.number = preferred_kind(context, is_ctp),
                     .address_index = context.get()->eid_index,
                     .tier = is_ctp != destination.is_this_host() ? Path::Tier::first : Path::Tier::second,
                     .nearness = context.is_bonding() && !destination.is_this_host(),
                     .is_default = !context.is_bonding() && is_ctp != has_rtp});
  }
  if (!paths.empty()) return paths;
  throw context.errors().make(
      Errc::no_device,
      "it has no reliable jetties of the path, mode, priority and service level that the options allow");
}

std::string explain_urma_paths(const UrmaContext& context) {
  const std::vector<Path> paths = urma_paths(context, {});
  std::vector<std::string> kinds;
  for (const Path& path : paths) {
    const char* peers = path.tier == Path::Tier::first ? " on this host" : " to other hosts";
    kinds.push_back(UrmaAddress::describe(path.number) + " at priority " +
                    std::to_string(priority_for(context, path.number).value_or(0)) + (paths.size() > 1 ? peers : ""));
  }
  return joined(kinds, ", and ");
}

}  // namespace cqpoll::detail
