#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>

#include "cqpoll/process.h"

namespace cqpoll::detail {

// The base of an object whose state a poller changes and other threads wait for. Any thread may call. Every call but
// the first three needs the lock, and a call that takes the Lock by value releases it.
class Monitor {
 public:
  using Lock = std::unique_lock<std::mutex>;
  using Deadline = std::chrono::steady_clock::time_point;

  // Learns of changes without blocking a thread in wait().
  class Observer {
   public:
    // Runs on the thread that made the change. Once this call has released the lock, the observer may be destroyed at
    // any moment. Throws std::bad_alloc.
    virtual void on_change(Lock lock) = 0;

   protected:
    ~Observer() = default;
  };

  virtual ~Monitor() = default;

  // If this is true, the lock may never become free.
  bool is_inherited() const { return generation_.is_inherited(); }
  [[nodiscard]] Lock lock() { return Lock(mutex_); }
  [[nodiscard]] Lock try_lock() { return {mutex_, std::try_to_lock}; }
  // The monitor has at most one observer, and does not own it. Null removes the observer.
  void observe(Observer* observer) { observer_ = observer; }
  // Wakes the threads in wait() and calls the observer.
  void notify_change(Lock lock);

  // Blocks until `condition`, which is called with the lock, is true. Returns false if the deadline came first.
  template <class Condition>
  bool wait(Lock& lock, Condition condition, Deadline deadline = Deadline::max()) {
    while (!condition()) {
      if (!await_change(lock, deadline)) return condition();
    }
    return true;
  }

  // The owner calls this when it has finished with the object. It may block briefly, after releasing the lock.
  virtual void close(Lock lock) = 0;

 private:
  bool await_change(Lock& lock, Deadline deadline);

  const ForkGeneration generation_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<std::uint32_t> changes_{0};  // written under the lock; a spinning waiter reads it without the lock
  int sleepers_ = 0;                       // the threads that are blocked on `changed_`
  Observer* observer_ = nullptr;
};

}  // namespace cqpoll::detail
