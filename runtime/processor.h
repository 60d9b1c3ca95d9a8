#pragma once

#include <cstddef>

namespace cqpoll::detail {

// Data that different threads write is kept this far apart. Kunpeng's last-level cache has lines of 128 bytes, and
// Intel's processors fetch their 64-byte lines in pairs.
inline constexpr std::size_t kFalseSharingBytes = 128;

// Call this in each round of a busy wait. It leaves the core's resources to its other hardware thread for a moment.
inline void spin_hint() noexcept {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");  // `yield` does nothing on most Arm cores
#endif
}

}  // namespace cqpoll::detail
