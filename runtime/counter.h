#pragma once

#include <atomic>
#include <cstdint>

namespace cqpoll::detail {

// One thread adds, with the instructions of a plain addition, and any may read.
class Counter {
 public:
  // Relaxed, all: a figure for display orders nothing.
  void add(std::uint64_t amount) noexcept { value_.store(get() + amount, std::memory_order_relaxed); }
  std::uint64_t get() const noexcept { return value_.load(std::memory_order_relaxed); }

 private:
  std::atomic<std::uint64_t> value_{0};
};

}  // namespace cqpoll::detail
