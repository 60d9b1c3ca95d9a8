#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

// The machine's CPUs and NUMA nodes, as hwloc reports them. CPUs have the kernel's numbers. Any thread may call these
// functions, also at exit and in a forked child.
namespace cqpoll::detail {

inline constexpr int kMaxCpus = 8192;  // the kernel's own limit

// The CPUs that the process had when cqpoll was loaded, and those that the main thread has now, as far as the cpuset
// allows them. So `taskset` confines the pollers, and a host that pins its main thread afterwards does not. Both
// results are in ascending order. Both throw Error.
std::vector<int> allowed_cpus();
std::vector<int> main_thread_cpus();

// Both return 0 or an errno. The second is for the main thread, and does to allowed_cpus() what `taskset` would have.
int pin_this_thread(const std::vector<int>& cpus);
int confine_process(const std::vector<int>& cpus);

// The first call of either of these two functions discovers the topology, which reads several files for each CPU. If
// the topology cannot be discovered, every CPU counts as the first thread of a core, and there is one NUMA node.
bool is_first_thread_of_core(int cpu);
std::size_t numa_node_count();

// `sysfs_path` is the folder of an RDMA or URMA device. The results are what sysfs says, even if this machine has no
// such CPU or node, and are empty if sysfs does not say.
std::vector<int> cpus_near_sysfs_device(const std::string& sysfs_path);
std::optional<int> numa_node_of_sysfs_device(const std::string& sysfs_path);
// Returns nothing if the kernel does not say.
std::optional<int> numa_node_of_page(const void* address);

}  // namespace cqpoll::detail
