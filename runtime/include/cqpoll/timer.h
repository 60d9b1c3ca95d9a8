#pragma once

#include <memory>

namespace cqpoll {

namespace detail {
struct TimerEntry;
class TimerQueue;
}  // namespace detail

// A handler that waits for its time: see Transport::start_timer(). Destroying or replacing the TimerHandle cancels the
// handler. A TimerHandle may outlive its transport and its runtime, and may be used on any thread.
class TimerHandle {
 public:
  TimerHandle() noexcept = default;
  TimerHandle(TimerHandle&& other) noexcept = default;
  TimerHandle& operator=(TimerHandle&& other) noexcept;
  ~TimerHandle() { cancel(); }

  // Returns true if this call prevented the handler from being called; the handler has then been destroyed. Never
  // blocks, so after a result of false the handler may still be running.
  bool cancel() noexcept;

 private:
  friend detail::TimerQueue;

  std::shared_ptr<detail::TimerEntry> entry_;
};

}  // namespace cqpoll
