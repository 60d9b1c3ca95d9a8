#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>

namespace cqpoll::detail {

// State that a poller changes and other threads wait for. Every call but lock() needs the lock.
class Monitor {
 public:
  using Lock = std::unique_lock<std::mutex>;
  using Deadline = std::chrono::steady_clock::time_point;

  class Observer {
   public:
    // On the thread that made the change. Once it has let go of the lock, it may be destroyed.
    virtual void on_change(Lock lock) noexcept = 0;

   protected:
    ~Observer() = default;
  };

  virtual ~Monitor() = default;

  [[nodiscard]] Lock lock() { return Lock(mutex_); }
  void observe(Observer* observer) { observer_ = observer; }
  void announce_change(Lock lock);

  // Returns false if the deadline came first.
  template <class Condition>
  bool wait(Lock& lock, Condition condition, Deadline deadline = Deadline::max()) {
    while (!condition()) {
      if (!await_change(lock, deadline)) return condition();
    }
    return true;
  }

  // The owner has done with it. May block briefly, without the lock.
  virtual void close(Lock lock) = 0;
  // After that: whether nothing is on its way to a peer any more.
  virtual bool is_over() const { return true; }

 private:
  bool await_change(Lock& lock, Deadline deadline);

  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<std::uint32_t> changes_{0};  // written under the lock
  int sleepers_ = 0;
  Observer* observer_ = nullptr;
};

}  // namespace cqpoll::detail
