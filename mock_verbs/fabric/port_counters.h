#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstdint>

#include "mock_verbs/fabric/machine.h"
#include "mock_verbs/fabric/process_slot.h"

namespace cqpoll::mock {

// The counters that sysfs shows for each port. They live in shared memory, and any thread of any process may use them.
class PortCounters {
 public:
  // Numbers the ports of all devices. A datagram is counted at each end separately, with kNoPort for the other end.
  static constexpr std::uint32_t index_of(std::uint32_t device, std::uint32_t port) {
    return device * kMaxPorts + port - 1;
  }
  static constexpr std::uint32_t kNoPort = kMaxDevices * kMaxPorts;

  struct Traffic {
    // Relaxed order is enough, because the counts publish no other data.
    void add(std::uint64_t length, std::uint32_t mtu_bytes) {
      bytes.fetch_add(length, std::memory_order_relaxed);
      const std::uint64_t needed = (length + mtu_bytes - 1) >> std::countr_zero(mtu_bytes);
      packets.fetch_add(std::max<std::uint64_t>(needed, 1), std::memory_order_relaxed);
    }

    std::atomic<std::uint64_t> bytes{0};
    std::atomic<std::uint64_t> packets{0};
  };
  struct Total {
    std::uint64_t bytes = 0;
    std::uint64_t packets = 0;
  };
  struct Retries {
    std::atomic<std::uint64_t> ack_timeouts{0};
    std::atomic<std::uint64_t> rnr_naks{0};
  };

  // Traffic is counted in several stripes, so that threads which send at once rarely write to the same cache line.
  std::uint32_t next_stripe() { return stripes_given_.fetch_add(1) % kStripes; }
  Traffic& traffic(std::uint32_t stripe, std::uint32_t from, std::uint32_t to) { return traffic_[stripe][from][to]; }
  Retries& retries(std::uint32_t port) { return retries_[port]; }

  Total sent_by(std::uint32_t port) const { return sum(port, true); }
  Total received_by(std::uint32_t port) const { return sum(port, false); }

 private:
  static constexpr std::uint32_t kStripes = 16;
  using Stripe = std::array<std::array<Traffic, kNoPort + 1>, kNoPort + 1>;

  Total sum(std::uint32_t port, bool as_source) const {
    Total total;
    for (const Stripe& stripe : traffic_) {
      for (std::uint32_t other = 0; other <= kNoPort; ++other) {
        const Traffic& part = as_source ? stripe[port][other] : stripe[other][port];
        total = {total.bytes + part.bytes.load(), total.packets + part.packets.load()};
      }
    }
    return total;
  }

  std::atomic<std::uint32_t> stripes_given_{0};
  std::array<Retries, kNoPort> retries_{};
  alignas(kCacheLine) std::array<Stripe, kStripes> traffic_{};
};

}  // namespace cqpoll::mock
