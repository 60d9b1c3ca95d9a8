#pragma once

#include <memory>

namespace cqpoll {

namespace detail {
struct TimerEntry;
class TimerQueue;
}  // namespace detail

// A handler that waits for its time: see Transport::start_timer(). Destroying or replacing the Timer cancels the
// handler. A Timer may outlive its transport and its runtime, and may be used on any thread.
class Timer {
 public:
  Timer() noexcept = default;
  Timer(Timer&& other) noexcept = default;
  Timer& operator=(Timer&& other) noexcept;
  ~Timer() { cancel(); }

  // Returns true if this call prevented the handler from being called; the handler has then been destroyed. Never
  // blocks, so after a result of false the handler may still be running.
  bool cancel() noexcept;

 private:
  friend detail::TimerQueue;

  std::shared_ptr<detail::TimerEntry> entry_;
};

}  // namespace cqpoll
