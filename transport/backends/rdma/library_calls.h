#pragma once

#include <arpa/inet.h>

#include <array>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <span>
#include <string>
#include <string_view>
#include <system_error>

#include "transport/backends/rdma/memory_limits.h"

// Helpers for calls into libibverbs and liburma.
namespace cqpoll::detail::nic {

// A deleter for unique_ptr. It ignores a failure, as on a removed device, because nothing more could be done.
template <auto destroy>
struct Destroy {
  template <class Object>
  void operator()(Object* object) const noexcept {
    destroy(object);
  }
};

// Formats a GID or an EID as an IPv6 address.
inline std::string address_text(std::span<const std::uint8_t, 16> raw) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  return ::inet_ntop(AF_INET6, raw.data(), text.data(), text.size());
}

inline std::string pkey_text(unsigned pkey) {
  std::array<char, 16> text{};
  std::snprintf(text.data(), text.size(), "0x%04x", pkey);
  return text.data();
}

// Names the failed call and the cause. If the cause may be a limit on memory, it adds the remedy. `bytes` is how
// much the call would have locked, or 0 if that is not known.
inline std::string describe_failure(const char* call, int error, std::size_t bytes) {
  constexpr int kLargestErrno = 511;
  error = std::abs(error);  // erdma returns negative numbers
  const bool has_cause = error != 0 && error <= kLargestErrno;
  std::string line = std::string(call) + " failed" + (has_cause ? ": " + std::generic_category().message(error) : "");
  const bool locks_nothing = std::string_view(call).find("_post_") != std::string_view::npos;
  if (locks_nothing || (error != ENOMEM && error != EPERM)) return line;

  if (const auto limit = address_space_limit(); limit && error == ENOMEM) {
    line += "; the address space is limited to " + std::to_string(*limit / 1024) + " KiB: raise `ulimit -v`";
    if (!locked_memory_limit()) return line;
  }
  if (bytes != 0) line += "; it needs " + std::to_string(bytes / 1024) + " KiB more locked memory";
  if (const auto limit = locked_memory_limit()) {
    return line + "; locked memory is limited to " + std::to_string(*limit / 1024) + " KiB: raise `ulimit -l`";
  }
  return line + "; `ulimit -l` does not bind this process, so look at the container's and the device's limits";
}

}  // namespace cqpoll::detail::nic
