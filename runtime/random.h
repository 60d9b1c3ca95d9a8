#pragma once

#include <sys/random.h>

#include <cstdint>

#include "runtime/system.h"

namespace cqpoll::detail {

// Returns bits that a peer cannot guess. Throws Error.
inline std::uint64_t random_bits() {
  std::uint64_t bits = 0;
  if (::getrandom(&bits, sizeof(bits), 0) != sizeof(bits)) throw system_failure("getrandom");
  return bits;
}

}  // namespace cqpoll::detail
