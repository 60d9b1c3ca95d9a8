#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <system_error>

#include "cqpoll/poller.h"
#include "cqpoll/timer.h"
#include "runtime/system.h"

namespace cqpoll::detail {

// Timers, as a source of one poller. Give it the background poller, so that pinned pollers never read the clock.
// Only that poller touches the queue; other threads start and cancel timers through the poller's tasks. Starting
// a timer may throw std::bad_alloc. A handler that throws std::bad_alloc is called again a little later.
class TimerQueue final : public Source, public std::enable_shared_from_this<TimerQueue> {
 public:
  using Handler = std::function<void(std::error_code)>;
  using Timers = std::multimap<std::chrono::steady_clock::time_point, std::shared_ptr<TimerEntry>>;

  // The caller adds the queue to `poller`. Throws Error.
  explicit TimerQueue(PollerHandle poller);
  ~TimerQueue() override { report_stop(); }

  // Any thread. Unless the timer is cancelled, `handler` is called exactly once: on the poller with no error when
  // `delay` has passed; with Errc::stopped if the poller stops or the queue is destroyed first; or inside this call,
  // with the poller's refusal, if the poller is not running.
  [[nodiscard]] TimerHandle start(std::chrono::nanoseconds delay, Handler handler);
  // The same, for a timer that nobody will cancel.
  void start_detached(std::chrono::nanoseconds delay, Handler handler) {
    schedule(make_entry(std::move(handler)), delay);
  }

  // Calls `action` on the poller after each `interval`, until the poller stops or the queue is destroyed.
  void repeat(std::chrono::nanoseconds interval, std::function<void()> action);

  std::size_t drain(std::size_t budget) noexcept override;
  int descriptor() const noexcept override { return timer_fd_.get(); }
  void consume_events() noexcept override { set_timer_fd(); }
  void on_stop() noexcept override { report_stop(); }

 private:
  friend TimerHandle;

  std::shared_ptr<TimerEntry> make_entry(Handler handler);
  void schedule(const std::shared_ptr<TimerEntry>& entry, std::chrono::nanoseconds delay);
  void enqueue(Timers::node_type node, std::chrono::nanoseconds delay) noexcept;
  void erase_later(std::shared_ptr<TimerEntry> entry) noexcept;
  void call_first(std::error_code error);
  void report_stop() noexcept;
  void set_timer_fd();

  const PollerHandle poller_;
  const UniqueFd timer_fd_;
  Timers timers_;
};

}  // namespace cqpoll::detail
