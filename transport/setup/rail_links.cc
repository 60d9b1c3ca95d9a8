#include "transport/setup/rail_links.h"

#include <tuple>

namespace cqpoll::detail {

// On the NIC of the first link, that link's path is known to work. Elsewhere the likeliest is one of the same number. A
// NIC with the name of the peer's is likely to be on the same switch.
LinkMaker::Made RailLinks::make_link(const Wanted& wanted, const Shard& shard) {
  const auto nic_of = [this](const Candidate& each) { return nics_beside(each.device->id()).first; };
  std::vector<std::string> reasons;
  Destination destination;
  if (wanted.offer) destination.link_address = wanted.offer->address;
  Candidates candidates = devices_.candidates(devices_.nics().provider_of(wanted.first_device), destination, reasons);

  const PathId first{wanted.first_device, wanted.first_path};
  const bool has_first = std::ranges::count(candidates, first, &Candidate::id) != 0;
  const NicNumber first_nic = nics_beside(wanted.first_device).first;
  std::erase_if(candidates, [&](const Candidate& each) {
    return (only(nic_of(each)) & wanted.nics) == 0 || (has_first && nic_of(each) == first_nic && each.id() != first);
  });
  if (candidates.empty()) throw no_usable_device(reasons);

  const auto rank = [&](const Candidate& each) {
    const bool has_peers_name = wanted.offer && NicTable::name_of(*each.device) == wanted.offer->nic_name;
    return std::tuple(each.path.tier, -each.path.match, each.device->is_standby(), !has_peers_name,
                      each.path.number != first.number, -each.path.nearness);
  };
  const Candidate& best = *std::ranges::min_element(candidates, {}, rank);
  const Device& device = *best.device;
  return {DeviceSet::make_link(best, shard.index(), shard.poller()).link, device.id(), nic_of(best),
          NicTable::name_of(device), device.numa_node()};
}

}  // namespace cqpoll::detail
