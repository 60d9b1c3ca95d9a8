#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

// The machine's CPUs and NUMA nodes, as hwloc reports them. CPUs have the kernel's numbers. Any thread may call these
// functions, also at exit and in a forked child.
namespace cqpoll::detail {

inline constexpr int kMaxCpus = 8192;  // the kernel's own limit

// The main thread's current affinity mask, in ascending order. The kernel keeps that mask inside the process's cpuset.
// The caller's own mask is not used, because the caller may be a pinned poller. Throws Error.
std::vector<int> allowed_cpus();

// Returns 0 or an errno.
int pin_this_thread(const std::vector<int>& cpus);

// The first call of either of these two functions discovers the topology, which reads several files for each CPU. If
// the topology cannot be discovered, every CPU counts as the first thread of a core, and there is one NUMA node.
bool is_first_thread_of_core(int cpu);
std::size_t numa_node_count();

// `sysfs_path` is the folder of an RDMA or URMA device. The results are what sysfs says, even if this machine has no
// such CPU or node, and are empty if sysfs does not say.
std::vector<int> cpus_near_sysfs_device(const std::string& sysfs_path);
std::optional<int> numa_node_of_sysfs_device(const std::string& sysfs_path);

}  // namespace cqpoll::detail
