#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "cqpoll/poller_group.h"
#include "runtime/process.h"
#include "runtime/system.h"
#include "runtime/topology.h"

// Chooses CPUs for pollers. Any thread may call these functions, and those of topology.h.
namespace cqpoll::detail {

// Where one poller runs.
struct CpuAssignment {
  int cpu = -1;         // -1: not pinned
  bool shared = false;  // another poller, of this process or of another, is on the same CPU
  UninheritedFd claim;  // while this socket is open, other processes can see that the CPU has a poller
};

// Returns an assignment for each poller. Throws Error if the options name a CPU that this process may not use.
std::vector<CpuAssignment> assign_cpus(const PollerGroupOptions& options);

// Both use lists such as "0-2,5". Unlike hwloc's bitmaps they keep order and duplicates, because poller i goes to the
// i-th CPU of a list. The parser allows spaces, and throws Error.
std::vector<int> parse_cpu_list(std::string_view text);
std::string format_cpu_list(const std::vector<int>& cpus);

}  // namespace cqpoll::detail
