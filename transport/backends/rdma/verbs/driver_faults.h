#pragma once

#include <infiniband/verbs.h>

namespace cqpoll::detail {

// The faults of particular drivers that no verb reveals in time. docs/mock-vendors.md gives their sources.
struct DriverFaults {
  static DriverFaults of(const ibv_device_attr& device) {
    constexpr std::uint32_t kBroadcom = 0x14e4;
    constexpr std::uint32_t kHuawei = 0x19e5;
    constexpr std::uint32_t kIntel = 0x8086;
    return {.loses_shared_receives = device.vendor_id == kBroadcom,
            .loses_markers = device.vendor_id == kIntel,
            .keeps_inline_bytes_in_sges = device.vendor_id == kHuawei};
  }

  // An SRQ's drain cannot be proved without a marker either.
  bool can_share_receives() const { return !loses_shared_receives && !loses_markers; }

  // bnxt_re does not report a shared receive that the device has flushed, so its buffer would never come back.
  bool loses_shared_receives = false;
  // irdma may never flush a send that is posted in the error state.
  bool loses_markers = false;
  // Older releases of hns report an inline size that a post may use only if the QP also has enough SGEs.
  bool keeps_inline_bytes_in_sges = false;
};

}  // namespace cqpoll::detail
