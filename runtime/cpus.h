#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "cqpoll/poller_group.h"
#include "runtime/system.h"
#include "runtime/uninherited_fd.h"

namespace cqpoll::detail {

// Where one poller runs.
struct CpuAssignment {
  int cpu = -1;  // -1: not pinned
  bool shared = false;
  UninheritedFd lease;  // tells other processes that the CPU has a poller on it
};

// One for each poller. Throws Error for a CPU that this process may not use.
std::vector<CpuAssignment> assign_cpus(const PollerGroupOptions& options);

// The process's affinity mask, which the kernel keeps inside its cpuset.
std::vector<int> allowed_cpus();
// Returns 0 or an errno.
int pin_this_thread(const std::vector<int>& cpus);

// "0-2, 5". Throws Error.
std::vector<int> parse_cpu_list(std::string_view text);
std::string format_cpu_list(const std::vector<int>& cpus);

}  // namespace cqpoll::detail
