#pragma once

#include <arpa/inet.h>
#include <sys/resource.h>

#include <array>
#include <cstdint>
#include <string>
#include <system_error>

// For the drivers' calls into their libraries.
namespace cqpoll::detail::nic {

// A destroy that fails, as on a removed device, leaves nothing more to do.
template <auto destroy>
struct Destroy {
  template <class Object>
  void operator()(Object* object) const noexcept {
    destroy(object);
  }
};

// Of a GID or an EID.
inline std::string address_text(const std::uint8_t (&raw)[16]) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  return ::inet_ntop(AF_INET6, raw, text.data(), text.size());
}

// Names the call and the cause, and the remedy where that is the locked-memory limit. `bytes` is what the call would
// have locked, if known.
inline std::string describe_failure(const char* call, int error, std::size_t bytes) {
  constexpr int kLargestErrno = 511;
  const bool has_cause = error > 0 && error <= kLargestErrno;
  std::string line = std::string(call) + " failed" + (has_cause ? ": " + std::generic_category().message(error) : "");
  const bool locks_nothing = std::string_view(call).find("_post_") != std::string_view::npos;
  if (locks_nothing || (error != ENOMEM && error != EPERM)) return line;

  rlimit limit{};
  ::getrlimit(RLIMIT_MEMLOCK, &limit);
  if (bytes != 0) line += "; it needs " + std::to_string(bytes / 1024) + " KiB more locked memory";
  if (limit.rlim_cur == RLIM_INFINITY)
    return line + "; `ulimit -l` sets no limit, so look at the container's and the device's";
  return line + "; the limit is " + std::to_string(limit.rlim_cur / 1024) + " KiB: raise `ulimit -l`";
}

}  // namespace cqpoll::detail::nic
