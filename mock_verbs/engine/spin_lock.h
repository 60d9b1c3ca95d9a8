#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>

namespace cqpoll::mock {

// Spins, then yields, then sleeps, so that waiting for a descheduled thread does not keep it off the CPU.
class Backoff {
 public:
  void wait() {
    ++rounds_;
    if (is_sleeping()) {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    } else if (rounds_ >= kSpins) {
      std::this_thread::yield();
    }
  }
  bool is_sleeping() const { return rounds_ >= 2 * kSpins; }

 private:
  static constexpr unsigned kSpins = 128;
  unsigned rounds_ = 0;
};

// For threads of one process. No lock is ever shared between processes: one of them could die holding it.
// A waiter that has had to sleep gets the lock next, or a thread that polls without pause could keep it out for ever.
class SpinLock {
 public:
  void lock() {
    // Acquire and release: an ordinary lock.
    if (std::uint32_t free = 0; !state_.compare_exchange_strong(free, kHeld, std::memory_order_acquire)) [[unlikely]] {
      lock_contended();
    }
  }
  // Relaxed: a sleeper that this misses is seen by a later unlock, and only a holder takes one away.
  void unlock() { state_.store(sleepers_.load(std::memory_order_relaxed), std::memory_order_release); }

 private:
  static constexpr std::uint32_t kHeld = ~0U;

  [[gnu::noinline]] void lock_contended() {
    bool is_sleeper = false;
    Backoff backoff;
    for (;;) {
      if (backoff.is_sleeping() && !is_sleeper) {
        is_sleeper = true;
        ++sleepers_;
      }
      std::uint32_t seen = state_.load();
      if (seen != kHeld && (seen == 0 || is_sleeper) && state_.compare_exchange_strong(seen, kHeld)) break;
      backoff.wait();
    }
    if (is_sleeper) --sleepers_;
  }

  std::atomic<std::uint32_t> state_{0};  // kHeld; or free, but only for a sleeper unless it is 0
  std::atomic<std::uint32_t> sleepers_{0};
};

}  // namespace cqpoll::mock
