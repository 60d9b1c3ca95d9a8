// What the kernel and the container allow this process.
#include <dlfcn.h>
#include <sys/utsname.h>

#include <filesystem>
#include <fstream>

#include "runtime/cpus.h"
#include "tools/cqpoll/doctor/findings.h"
#include "transport/backends/rdma/memory_limits.h"

namespace cqpoll::tool {
namespace {

namespace fs = std::filesystem;

std::optional<double> quota_of(const fs::path& group) {
  double quota = 0;
  double period = 0;
  const bool is_set =
      std::ifstream(group / "cpu.max") >> quota >> period ||
      (std::ifstream(group / "cpu.cfs_quota_us") >> quota && std::ifstream(group / "cpu.cfs_period_us") >> period);
  return is_set && quota > 0 ? std::optional(quota / period) : std::nullopt;
}

// The smallest on the way up to the root, in either version of cgroups.
std::optional<double> cpu_quota() {
  std::optional<double> least;
  std::ifstream memberships("/proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(memberships, id, ':') &&
                                          std::getline(memberships, controllers, ':') &&
                                          std::getline(memberships, path);) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    for (fs::path group = path;; group = group.parent_path()) {
      if (const auto quota = quota_of("/sys/fs/cgroup" / fs::path(controllers) / group.relative_path())) {
        least = std::min(*quota, least.value_or(*quota));
      }
      if (!group.has_relative_path()) break;
    }
  }
  return least;
}

}  // namespace

Host examine_host() {
  utsname system{};
  ::uname(&system);
  Dl_info library{};
  ::dladdr(::dlsym(RTLD_DEFAULT, "ibv_get_device_list"), &library);
  Host host{.kernel = std::string(system.sysname) + " " + system.release + " " + system.machine,
            .verbs_library = library.dli_fname != nullptr ? library.dli_fname : "",
            .is_mock = ::dlsym(RTLD_DEFAULT, "cqpoll_mock_is_loaded") != nullptr,
            .locked_memory_limit = detail::nic::locked_memory_limit(),
            .descriptor_limit = detail::nic::resource_limit(RLIMIT_NOFILE).value_or(RLIM_INFINITY),
            .cpus = detail::allowed_cpus(),
            .cpu_quota = cpu_quota()};
  host.numa_nodes = detail::numa_node_count();
  return host;
}

}  // namespace cqpoll::tool
