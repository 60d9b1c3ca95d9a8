#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>

#include "mock_verbs/fabric/machine.h"

namespace cqpoll::mock {

using Clock = std::chrono::steady_clock;

// Something that is out of order now and then. Its end is a time in shared memory, which any process may act on, so it
// comes even if the process that began it has died.
struct Outage {
  std::atomic<std::uint32_t> changes{0};  // odd while it lasts
  std::atomic<Clock::time_point> ends_at{Clock::time_point::max()};

  bool is_active() const { return changes.load() % 2 != 0; }
  // Returns whether that changed anything.
  bool set_active(bool on) {
    std::uint32_t seen = changes.load();
    return (seen % 2 != 0) != on && changes.compare_exchange_strong(seen, seen + 1);
  }
};

// The state of the fabric's devices and links, the same for every process on it.
struct LinkState {
  struct Port {
    Outage down;
    Outage black_hole;
  };
  struct Device {
    Outage removed;
    std::array<Port, kMaxPorts> ports;
  };

  std::atomic<std::uint32_t> epoch{0};  // raised after any change, so that senders need check nothing else
  std::array<Device, kMaxDevices> devices;

  bool carries_packets(std::uint32_t device, std::uint32_t port) const {
    const Port& state = devices[device].ports[port - 1];
    return !devices[device].removed.is_active() && !state.down.is_active() && !state.black_hole.is_active();
  }

  template <class Visit>
  void for_each_outage(Visit visit) {
    for (Device& device : devices) {
      visit(device.removed);
      for (Port& port : device.ports) {
        visit(port.down);
        visit(port.black_hole);
      }
    }
  }
};

}  // namespace cqpoll::mock
