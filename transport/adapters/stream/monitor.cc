#include "transport/adapters/stream/monitor.h"

#include <thread>
#include <utility>

namespace cqpoll::detail {

void Monitor::notify_change(Lock lock) {
  // Relaxed: the counter only tells a spinning waiter to take the lock, and the lock orders everything else.
  changes_.store(changes_.load() + 1, std::memory_order_relaxed);
  if (sleepers_ != 0) changed_.notify_all();
  if (observer_ != nullptr) observer_->on_change(std::move(lock));
}

// A reply often comes sooner than a thread can fall asleep and wake, so the waiter spins before it sleeps.
bool Monitor::await_change(Lock& lock, Deadline deadline) {
  constexpr std::chrono::microseconds kSpin{50};
  const auto has_changed = [this, seen = changes_.load()] { return changes_.load() != seen; };
  const Deadline start = Deadline::clock::now();
  if (start >= deadline) return false;
  lock.unlock();
  while (!has_changed() && Deadline::clock::now() < start + kSpin) std::this_thread::yield();
  lock.lock();
  ++sleepers_;
  const bool is_in_time = changed_.wait_until(lock, deadline, has_changed);
  --sleepers_;
  return is_in_time;
}

}  // namespace cqpoll::detail
