#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>

namespace cqpoll::mock {

// A waiter first spins, then yields and then sleeps, so that it does not keep a descheduled lock holder off the CPU.
class Backoff {
 public:
  void wait() {
    ++rounds_;
    if (is_sleeping()) {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    } else if (rounds_ >= kSpins) {
      std::this_thread::yield();
    } else {
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("isb");
#endif
    }
  }
  bool is_sleeping() const { return rounds_ >= 2 * kSpins; }

 private:
  static constexpr unsigned kSpins = 128;
  unsigned rounds_ = 0;
};

// A lock for the threads of one process. No lock is ever shared between processes, because a process could die while
// holding it. A waiter that has had to sleep gets the lock next. Otherwise a thread that polls without pause could
// starve the waiter for ever.
class SpinLock {
 public:
  void lock() {
    // As in any lock, acquire order here pairs with release order in unlock().
    if (std::uint32_t free = 0; !state_.compare_exchange_strong(free, kHeld, std::memory_order_acquire)) [[unlikely]] {
      lock_contended();
    }
  }
  // The store uses release order to publish the critical section. The load is relaxed: if it misses a new sleeper, a
  // later unlock sees the sleeper, and the count falls only while the lock is held.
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

  // kHeld means locked, and 0 means free. Any other value means free, but reserved for a waiter that has slept.
  std::atomic<std::uint32_t> state_{0};
  std::atomic<std::uint32_t> sleepers_{0};
};

}  // namespace cqpoll::mock
