#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>

#include "mock_verbs/fabric/machine.h"

namespace cqpoll::mock {

using Clock = std::chrono::steady_clock;

// A temporary failure of a device or a port. The end time is in shared memory, and any process may act on it. So the
// outage ends even if the process that began it has died.
struct Outage {
  std::atomic<std::uint32_t> changes{0};  // The count is odd while the outage lasts.
  std::atomic<Clock::time_point> ends_at{Clock::time_point::max()};

  bool is_active() const { return changes.load() % 2 != 0; }
  // Returns whether this call changed the state.
  bool set_active(bool on) {
    std::uint32_t seen = changes.load();
    return (seen % 2 != 0) != on && changes.compare_exchange_strong(seen, seen + 1);
  }
};

// One direction of a port that has a bandwidth. The requests of all processes take turns on it.
struct Wire {
  std::atomic<Clock::time_point> busy_until{Clock::time_point()};

  // Returns when the bytes will have passed, if they begin no sooner than `earliest`.
  Clock::time_point reserve(Clock::time_point earliest, std::size_t bytes, std::uint64_t bandwidth) {
    if (bandwidth == 0) return earliest;
    const std::chrono::nanoseconds length(bytes * 1'000'000'000 / bandwidth);
    Clock::time_point seen = busy_until.load();
    while (!busy_until.compare_exchange_weak(seen, std::max(seen, earliest) + length)) {
    }
    return std::max(seen, earliest) + length;
  }
};

// The state of the fabric's devices and links. It lives in shared memory, so every process sees the same state.
struct LinkState {
  struct Port {
    Outage down;
    Outage black_hole;
    Wire out;
    Wire in;
  };
  struct Device {
    Outage removed;
    std::array<Port, kMaxPorts> ports;
  };

  // The epoch is incremented after every change, so a sender with a cached route needs to check nothing else.
  std::atomic<std::uint32_t> epoch{0};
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
