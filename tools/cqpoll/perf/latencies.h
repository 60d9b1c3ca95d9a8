#pragma once

#include <algorithm>
#include <bit>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <vector>

namespace cqpoll::tool {

// A histogram of nanoseconds, exact below 1024 and within 0.2% above. Adding takes a shift and an increment, as it
// happens between two messages.
class Latencies {
 public:
  void add(std::chrono::nanoseconds time) {
    const auto value = static_cast<std::uint64_t>(time.count());
    const auto shift = static_cast<unsigned>(std::bit_width(value >> kExactBits));
    ++counts_[(std::size_t{shift} << (kExactBits - 1)) + (value >> shift)];
    ++total_;
  }

  void merge(const Latencies& other) {
    std::transform(counts_.begin(), counts_.end(), other.counts_.begin(), counts_.begin(), std::plus());
    total_ += other.total_;
  }

  // The least value that `fraction` of all are at or below; 0 if there are none.
  double quantile_us(double fraction) const {
    const auto rank = static_cast<std::uint64_t>(std::ceil(fraction * static_cast<double>(total_)));
    std::size_t bucket = 0;
    for (std::uint64_t seen = counts_[0]; seen < rank;) seen += counts_[++bucket];
    const std::size_t shift = std::max<std::size_t>(bucket >> (kExactBits - 1), 1) - 1;
    return static_cast<double>((bucket - (shift << (kExactBits - 1))) << shift) / 1000;
  }

 private:
  static constexpr unsigned kExactBits = 10;

  std::vector<std::uint64_t> counts_ = std::vector<std::uint64_t>(64 << (kExactBits - 1));
  std::uint64_t total_ = 0;
};

}  // namespace cqpoll::tool
