#include "runtime/timer_queue.h"

#include <sys/timerfd.h>

#include <algorithm>
#include <atomic>
#include <optional>
#include <utility>

namespace cqpoll {
namespace detail {

struct TimerEntry {
  // The queue and cancel() race for the handler. Only the first caller gets it; later callers get an empty function.
  TimerQueue::Handler claim() noexcept {
    const bool was_claimed = is_claimed.exchange(true);
    return was_claimed ? nullptr : std::exchange(handler, nullptr);
  }

  void call(std::error_code error) {
    if (const TimerQueue::Handler claimed = claim()) claimed(error);
  }

  std::weak_ptr<TimerQueue> queue;
  TimerQueue::Handler handler;
  std::atomic<bool> is_claimed{false};
  std::optional<TimerQueue::Timers::iterator> position;  // used only by the poller; set while the entry is queued
};

TimerQueue::TimerQueue(PollerHandle poller)
    : poller_(std::move(poller)),
      timer_fd_(::timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK), "timerfd_create") {}

TimerHandle TimerQueue::start(std::chrono::nanoseconds delay, Handler handler) {
  TimerHandle timer;
  timer.entry_ = schedule(delay, std::move(handler));
  return timer;
}

std::shared_ptr<TimerEntry> TimerQueue::schedule(std::chrono::nanoseconds delay, Handler handler) {
  constexpr std::chrono::years kLongestDelay{100};  // so that adding the clock's reading cannot overflow
  delay = std::clamp<std::chrono::nanoseconds>(delay, {}, kLongestDelay);
  auto entry = std::make_shared<TimerEntry>();
  entry->queue = weak_from_this();
  entry->handler = std::move(handler);

  // The delay starts when the poller takes the timer, so that time spent behind the poller's other tasks is not
  // counted.
  const std::error_code refusal = poller_.post([self = shared_from_this(), entry, delay] {
    entry->position = self->timers_.emplace(std::chrono::steady_clock::now() + delay, entry);
    if (entry->position == self->timers_.begin()) self->set_timer_fd();
  });
  if (refusal) entry->call(refusal);
  return entry;
}

// A poller that refuses the task is stopping, and then empties the queue anyway.
void TimerQueue::erase_later(std::shared_ptr<TimerEntry> entry) {
  poller_.post([self = shared_from_this(), entry = std::move(entry)] {
    if (entry->position) self->timers_.erase(*entry->position);
  });
}

void TimerQueue::call_first(std::error_code error) {
  const std::shared_ptr<TimerEntry> entry = std::move(timers_.extract(timers_.begin()).mapped());
  entry->position.reset();
  entry->call(error);
}

// The budget does not apply: a timer that a handler starts is only queued in a later turn, so the loop is bounded.
std::size_t TimerQueue::drain(std::size_t /*budget*/) noexcept {
  const auto now = std::chrono::steady_clock::now();
  std::size_t count = 0;
  while (!timers_.empty() && timers_.begin()->first <= now) {
    call_first({});
    ++count;
  }
  if (count != 0) set_timer_fd();
  return count;
}

void TimerQueue::report_stop() noexcept {
  while (!timers_.empty()) call_first(Errc::stopped);
}

// Setting a timerfd also clears an expiry that has not been read, so the descriptor is never read.
void TimerQueue::set_timer_fd() {
  const auto due = timers_.empty() ? 0 : std::chrono::nanoseconds(timers_.begin()->first.time_since_epoch()).count();
  const itimerspec setting{{}, {due / 1'000'000'000, due % 1'000'000'000}};
  ::timerfd_settime(timer_fd_.get(), TFD_TIMER_ABSTIME, &setting, nullptr);
}

}  // namespace detail

TimerHandle& TimerHandle::operator=(TimerHandle&& other) noexcept {
  TimerHandle replaced(std::move(other));
  entry_.swap(replaced.entry_);
  return *this;
}

// The handler may own this TimerHandle, so the handler is destroyed last.
bool TimerHandle::cancel() noexcept {
  const detail::TimerQueue::Handler handler = entry_ ? entry_->claim() : nullptr;
  if (!handler) return false;
  if (const auto queue = entry_->queue.lock()) queue->erase_later(entry_);
  return true;
}

}  // namespace cqpoll
