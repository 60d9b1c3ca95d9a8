#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace cqpoll::mock {

// Spins, then yields, then sleeps, so that waiting for a descheduled thread does not keep it off the CPU.
class Backoff {
 public:
  void wait() {
    if (++rounds_ < kSpins) return;
    if (rounds_ < 2 * kSpins) return std::this_thread::yield();
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  bool is_sleeping() const { return rounds_ >= 2 * kSpins; }

 private:
  static constexpr unsigned kSpins = 128;
  unsigned rounds_ = 0;
};

// For threads of one process. No lock is ever shared between processes: one of them could die holding it.
class SpinLock {
 public:
  void lock() {
    // Acquire and release: an ordinary lock.
    if (locked_.exchange(true, std::memory_order_acquire)) [[unlikely]] {
      lock_contended();
    }
  }
  void unlock() { locked_.store(false, std::memory_order_release); }

 private:
  [[gnu::noinline]] void lock_contended() {
    // Relaxed: only a hint that the exchange is worth trying.
    for (Backoff backoff; locked_.load(std::memory_order_relaxed) || locked_.exchange(true);) backoff.wait();
  }

  std::atomic<bool> locked_{false};
};

}  // namespace cqpoll::mock
