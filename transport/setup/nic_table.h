#pragma once

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "transport/backend_api/provider.h"
#include "transport/bulk/link_maker.h"

namespace cqpoll::detail {

// Numbers a transport's NICs, which are the ports of its RDMA devices. A NIC keeps its number when it is removed and
// comes back as a new Device. Any thread may call it.
class NicTable {
 public:
  static std::string name_of(const Device& device) {
    return device.name() + ":" + std::to_string(device.port_number());
  }

  // Throws std::bad_alloc.
  void add(const Device& device, bool is_named) {
    const std::lock_guard lock(mutex_);
    const Nic nic{&device.provider(), name_of(device)};
    auto place = std::ranges::find(nics_, nic);
    if (place == nics_.end()) place = nics_.insert(place, nic);
    const auto number = static_cast<NicNumber>(std::min<std::ptrdiff_t>(place - nics_.begin(), kMaxNics));
    devices_[device.id()] = {nic.provider, number};
    if (is_named) named_[nic.provider] |= only(number);
  }

  // The device must have been added.
  const Provider& provider_of(std::uint64_t device_id) const {
    const std::lock_guard lock(mutex_);
    return *devices_.at(device_id).first;
  }
  LinkMaker::Nics nics_beside(std::uint64_t device_id) const {
    const std::lock_guard lock(mutex_);
    const auto [provider, number] = devices_.at(device_id);
    const auto named = named_.find(provider);
    return {number, named != named_.end() ? named->second : 0};
  }
  // Whether the options name several NICs of one back end.
  bool has_several() const {
    const std::lock_guard lock(mutex_);
    return std::ranges::any_of(named_, [](const auto& each) { return std::popcount(each.second) > 1; });
  }

 private:
  struct Nic {
    const Provider* provider;
    std::string name;

    bool operator==(const Nic&) const = default;
  };

  mutable std::mutex mutex_;
  std::vector<Nic> nics_;
  std::map<std::uint64_t, std::pair<const Provider*, NicNumber>> devices_;  // by id
  std::map<const Provider*, NicSet> named_;
};

}  // namespace cqpoll::detail
