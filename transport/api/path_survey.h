#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "cqpoll/transport.h"

namespace cqpoll::detail {

// How one of this host's paths fares with one of a listener's.
struct PathReport {
  std::string backend;
  std::string own_end;
  std::string peer_end;  // empty if the listener has no path that agrees with the own end
  bool is_last_resort = false;
  Error small;                 // the outcome of a probe with the shortest packets
  std::optional<Error> large;  // with the longest; nothing if that was not tried
  std::chrono::nanoseconds round_trip{};
};

// Tries every pair of RDMA paths between the devices that the options allow and the listener at `address`, for `cqpoll
// doctor --peer`. The listener sees connections that open and close with no message. It blocks, and throws Error if no
// device is usable.
std::vector<PathReport> survey_paths(const Runtime& runtime, TransportOptions options, const std::string& address);

}  // namespace cqpoll::detail
