#include "runtime/topology.h"

#include <hwloc.h>
#include <hwloc/linux.h>
#include <linux/mempolicy.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <locale>
#include <memory>
#include <mutex>
#include <new>
#include <thread>

#include "runtime/system.h"

namespace cqpoll::detail {
namespace {

using Bitmap = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;

Bitmap make_bitmap() {
  Bitmap bitmap(hwloc_bitmap_alloc(), hwloc_bitmap_free);
  if (!bitmap) throw std::bad_alloc();
  return bitmap;
}

std::vector<int> cpus_in(const Bitmap& bitmap) {
  std::vector<int> cpus;
  for (int cpu = hwloc_bitmap_first(bitmap.get()); cpu >= 0 && cpu < kMaxCpus;
       cpu = hwloc_bitmap_next(bitmap.get(), cpu)) {
    cpus.push_back(cpu);
  }
  return cpus;
}

// Returns nothing if the thread has ended.
std::vector<int> cpus_of_thread(hwloc_topology_t topology, pid_t thread) {
  const Bitmap mask = make_bitmap();
  return hwloc_linux_get_tid_cpubind(topology, thread, mask.get()) == 0 ? cpus_in(mask) : std::vector<int>();
}

std::vector<int> united(const std::vector<int>& some, const std::vector<int>& more) {
  std::vector<int> all;
  std::ranges::set_union(some, more, std::back_inserter(all));
  return all;
}

// A plug-in may be loaded after its host has pinned the main thread. The other threads then show what the process has.
std::vector<int> cpus_of_all_threads(hwloc_topology_t topology) {
  std::vector<int> cpus = cpus_of_thread(topology, ::getpid());
  std::error_code no_proc;
  for (std::filesystem::directory_iterator task("/proc/self/task", no_proc), end; task != end;
       task.increment(no_proc)) {
    cpus = united(cpus, cpus_of_thread(topology, std::stoi(task->path().filename())));
  }
  return cpus;
}

// Never destroyed, because other threads may still start pollers while the process exits.
struct Topologies {
  // For the affinity calls, and never loaded. A loaded topology would cut each mask down to the CPUs that it knows,
  // which are too few after a CPU is plugged in, or if HWLOC_XMLFILE describes another machine.
  hwloc_topology_t unloaded = nullptr;

  // Guards the members below. fork() waits for this mutex, so no child inherits a half-loaded topology.
  std::mutex mutex;
  std::vector<int> cpus_at_load;
  hwloc_topology_t machine = nullptr;  // read-only once it is loaded
  bool discovery_was_tried = false;
  bool is_loaded = false;
};

Topologies& topologies() {
  static Topologies* const instance = [] {
    auto made = std::make_unique<Topologies>();
    const auto lock = [] { topologies().mutex.lock(); };
    const auto unlock = [] { topologies().mutex.unlock(); };
    if (hwloc_topology_init(&made->unloaded) != 0 || hwloc_topology_init(&made->machine) != 0 ||
        ::pthread_atfork(lock, unlock, unlock) != 0) {
      throw std::bad_alloc();
    }
    made->cpus_at_load = cpus_of_all_threads(made->unloaded);
    return made.release();
  }();
  return *instance;
}

// hwloc_topology_init() takes a global mutex of hwloc's, which a forked child may inherit locked by any thread that
// uses hwloc. The call also opens hwloc's plug-ins, if any are installed, and so takes the dynamic loader's lock. It is
// therefore made only at load. The other hwloc calls in this file take neither lock.
[[gnu::constructor(101)]] void init_topologies() { topologies(); }

bool discover(hwloc_topology_t topology) {
  // hwloc complains on standard error if sysfs has no CPU topology, as in some containers.
  const std::string folder = "/sys/devices/system/cpu/cpu" + std::to_string(main_thread_cpus().front()) + "/topology";
  if (::access(folder.c_str(), F_OK) != 0) return false;

  // The x86 back end would move this thread to each CPU in turn. The call fails where there is no such back end.
  hwloc_topology_set_components(topology, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, "x86");
  unsigned long flags = HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED;  // so the result stays true when the cpuset changes
#if HWLOC_API_VERSION >= 0x00020800
  // These only save time.
  flags |= HWLOC_TOPOLOGY_FLAG_NO_DISTANCES | HWLOC_TOPOLOGY_FLAG_NO_MEMATTRS | HWLOC_TOPOLOGY_FLAG_NO_CPUKINDS;
#endif
  // hwloc always keeps hardware threads and NUMA nodes. Cores are added; caches and I/O devices are not looked for.
  return hwloc_topology_set_flags(topology, flags) == 0 &&
         hwloc_topology_set_all_types_filter(topology, HWLOC_TYPE_FILTER_KEEP_NONE) == 0 &&
         hwloc_topology_set_type_filter(topology, HWLOC_OBJ_CORE, HWLOC_TYPE_FILTER_KEEP_ALL) == 0 &&
         hwloc_topology_load(topology) == 0;
}

// Returns null if the topology cannot be discovered.
hwloc_topology_t machine_topology() {
  Topologies& state = topologies();
  const std::lock_guard lock(state.mutex);
  if (!state.discovery_was_tried) {
    state.is_loaded = discover(state.machine);
    state.discovery_was_tried = true;
  }
  return state.is_loaded ? state.machine : nullptr;
}

}  // namespace

std::vector<int> main_thread_cpus() {
  std::vector<int> cpus = cpus_of_thread(topologies().unloaded, ::getpid());
  if (cpus.empty()) throw system_failure("sched_getaffinity");
  return cpus;
}

// The cpuset may have shrunk since the load. The kernel cuts a mask down to the cpuset, so a thread tries the mask.
std::vector<int> allowed_cpus() {
  std::vector<int> allowed = main_thread_cpus();
  std::unique_lock lock(topologies().mutex);
  const std::vector<int> wanted = united(allowed, topologies().cpus_at_load);
  lock.unlock();
  if (wanted == allowed) return allowed;
  try {
    std::thread([&] {
      if (pin_this_thread(wanted) == 0) allowed = cpus_of_thread(topologies().unloaded, ::gettid());
    }).join();
  } catch (const std::system_error& error) {
    throw system_failure("cannot start a thread", error.code().value());
  }
  return allowed;
}

int confine_process(const std::vector<int>& cpus) {
  const std::lock_guard lock(topologies().mutex);
  topologies().cpus_at_load = cpus;
  return pin_this_thread(cpus);
}

int pin_this_thread(const std::vector<int>& cpus) {
  const Bitmap mask(hwloc_bitmap_alloc(), hwloc_bitmap_free);
  if (!mask) return ENOMEM;
  for (const int cpu : cpus) {
    if (cpu < 0 || cpu >= kMaxCpus) continue;
    if (hwloc_bitmap_set(mask.get(), static_cast<unsigned>(cpu)) != 0) return ENOMEM;
  }
  return hwloc_linux_set_tid_cpubind(topologies().unloaded, ::gettid(), mask.get()) == 0 ? 0 : errno;
}

bool is_first_thread_of_core(int cpu) {
  hwloc_topology_t topology = machine_topology();
  if (topology == nullptr) return true;
  hwloc_obj_t thread = hwloc_get_pu_obj_by_os_index(topology, static_cast<unsigned>(cpu));
  if (thread == nullptr) return true;
  hwloc_obj_t core = hwloc_get_ancestor_obj_by_type(topology, HWLOC_OBJ_CORE, thread);
  return core == nullptr || hwloc_bitmap_first(core->cpuset) == cpu;
}

std::size_t numa_node_count() {
  hwloc_topology_t topology = machine_topology();
  if (topology == nullptr) return 1;
  return static_cast<std::size_t>(std::max(hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_NUMANODE), 1));
}

// The device's own files are read, because hwloc could find the device only by scanning every PCI bus, and would not
// find a mock device at all.
std::vector<int> cpus_near_sysfs_device(const std::string& sysfs_path) {
  std::string list;
  std::ifstream(sysfs_path + "/device/local_cpulist") >> list;
  const Bitmap cpus = make_bitmap();
  if (hwloc_bitmap_list_sscanf(cpus.get(), list.c_str()) != 0) return {};
  return cpus_in(cpus);
}

std::optional<int> numa_node_of_page(const void* address) {
  int node = 0;
  if (::syscall(SYS_get_mempolicy, &node, nullptr, 0, address, MPOL_F_NODE | MPOL_F_ADDR) != 0) return std::nullopt;
  return node;
}

std::optional<int> numa_node_of_sysfs_device(const std::string& sysfs_path) {
  std::ifstream file(sysfs_path + "/device/numa_node");
  file.imbue(std::locale::classic());
  int node = -1;  // also what the kernel writes if the device has no node
  if (file >> node && node >= 0) return node;
  return std::nullopt;
}

}  // namespace cqpoll::detail
