#pragma once

#include "transport/bulk/link_maker.h"
#include "transport/setup/device_set.h"

namespace cqpoll::detail {

// Chooses the paths of rails among a transport's devices.
class RailLinks final : public LinkMaker {
 public:
  // `devices` must outlive the calls.
  explicit RailLinks(DeviceSet& devices) : devices_(devices) {}

  Nics nics_beside(std::uint64_t device_id) const override { return devices_.nics().nics_beside(device_id); }
  Made make_link(const Wanted& wanted, const Shard& shard) override;

 private:
  DeviceSet& devices_;
};

}  // namespace cqpoll::detail
