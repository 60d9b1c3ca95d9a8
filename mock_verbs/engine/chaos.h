#pragma once

#include <chrono>
#include <cstdint>

namespace cqpoll::mock {

// The random source of one object under --chaos. A drawn value depends only on the seed, on the object's ordinal in its
// process, and on the number of earlier draws. The same program therefore gets the same schedule however its threads
// interleave. The object that owns a Chaos must guard it with a lock.
class Chaos {
 public:
  Chaos(std::uint64_t seed, std::uint64_t object) : state_(mix(mix(seed) + object)) {}

  std::uint64_t draw() {
    state_ += 0x9e37'79b9'7f4a'7c15;
    return mix(state_);
  }
  bool one_in(std::uint64_t odds) { return draw() % odds == 0; }

  // The delay is usually zero, often as long as on a busy network, and occasionally as long as a retransmission.
  std::chrono::microseconds delay() {
    if (one_in(200)) return std::chrono::microseconds(1 + draw() % 3000);
    if (one_in(4)) return std::chrono::microseconds(1 + draw() % 150);
    return std::chrono::microseconds(0);
  }

 private:
  // This is the finaliser of SplitMix64.
  static std::uint64_t mix(std::uint64_t value) {
    value = (value ^ value >> 30) * 0xbf58'476d'1ce4'e5b9;
    value = (value ^ value >> 27) * 0x94d0'49bb'1331'11eb;
    return value ^ value >> 31;
  }

  std::uint64_t state_;
};

}  // namespace cqpoll::mock
