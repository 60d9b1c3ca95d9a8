#pragma once

#include <atomic>
#include <cstdint>

namespace cqpoll::detail {

// A statistic that one thread adds to and any thread may read. Adding costs no more than a plain addition.
class Counter {
 public:
  // Every access is relaxed, because the value is only displayed and orders no other memory.
  [[gnu::always_inline]] void add(std::uint64_t amount) noexcept {
    value_.store(get() + amount, std::memory_order_relaxed);
  }
  std::uint64_t get() const noexcept { return value_.load(std::memory_order_relaxed); }

 private:
  std::atomic<std::uint64_t> value_{0};
};

}  // namespace cqpoll::detail
