#pragma once

#include <linux/capability.h>
#include <sys/resource.h>

#include <cstdint>
#include <fstream>
#include <locale>
#include <optional>
#include <string>

// The limits that can make a device refuse memory. Each result is empty if that limit does not bind this process.
namespace cqpoll::detail::nic {

inline std::optional<std::uint64_t> resource_limit(int resource) {
  rlimit limit{};
  ::getrlimit(resource, &limit);
  return limit.rlim_cur != RLIM_INFINITY ? std::optional<std::uint64_t>(limit.rlim_cur) : std::nullopt;
}

inline std::optional<std::uint64_t> address_space_limit() { return resource_limit(RLIMIT_AS); }

// CAP_IPC_LOCK lifts the limit, but not in a user namespace.
inline std::optional<std::uint64_t> locked_memory_limit() {
  std::ifstream uid_map("/proc/self/uid_map");
  std::ifstream status("/proc/self/status");
  uid_map.imbue(std::locale::classic());
  status.imbue(std::locale::classic());
  std::uint64_t inside = 0;
  std::uint64_t outside = 0;
  std::uint64_t users = 0;
  const bool is_in_namespace = uid_map >> inside >> outside >> users && users != UINT32_MAX;
  std::uint64_t capabilities = 0;
  for (std::string word; status >> word;) {
    if (word == "CapEff:") status >> std::hex >> capabilities;
  }
  const bool is_exempt = !is_in_namespace && (capabilities >> CAP_IPC_LOCK & 1) != 0;
  return is_exempt ? std::nullopt : resource_limit(RLIMIT_MEMLOCK);
}

}  // namespace cqpoll::detail::nic
