#include "runtime/timer_queue.h"

#include <sys/timerfd.h>

#include <algorithm>
#include <atomic>
#include <optional>
#include <utility>

#include "runtime/out_of_memory.h"

namespace cqpoll {
namespace detail {

struct TimerEntry {
  // The queue and cancel() race for the handler. Only the first caller gets it; later callers get an empty function.
  TimerQueue::Handler claim() noexcept {
    const bool was_claimed = is_claimed.exchange(true);
    return was_claimed ? nullptr : std::exchange(handler, nullptr);
  }

  // Returns false if the handler has been put back, because it repeats or ran out of memory.
  bool call(std::error_code error) noexcept {
    TimerQueue::Handler claimed = claim();
    if (!claimed) return true;
    const bool has_returned = unless_out_of_memory([&] { claimed(error); });
    if (error || (has_returned && !interval) || is_cancelled.load()) return true;
    handler = std::move(claimed);
    is_claimed.store(false);
    return false;
  }

  std::weak_ptr<TimerQueue> queue;
  TimerQueue::Handler handler;
  std::atomic<bool> is_claimed{false};
  std::atomic<bool> is_cancelled{false};
  std::optional<std::chrono::nanoseconds> interval;      // set if the timer repeats
  std::optional<TimerQueue::Timers::iterator> position;  // used only by the poller; set while the entry is queued
};

TimerQueue::TimerQueue(PollerHandle poller)
    : poller_(std::move(poller)),
      timer_fd_(::timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK), "timerfd_create") {}

TimerHandle TimerQueue::start(std::chrono::nanoseconds delay, Handler handler) {
  TimerHandle timer;
  timer.entry_ = make_entry(std::move(handler));
  schedule(timer.entry_, delay);
  return timer;
}

void TimerQueue::repeat(std::chrono::nanoseconds interval, std::function<void()> action) {
  const std::shared_ptr<TimerEntry> entry = make_entry([action = std::move(action)](std::error_code stopped) {
    if (!stopped) action();
  });
  entry->interval = interval;
  schedule(entry, interval);
}

std::shared_ptr<TimerEntry> TimerQueue::make_entry(Handler handler) {
  auto entry = std::make_shared<TimerEntry>();
  entry->queue = weak_from_this();
  entry->handler = std::move(handler);
  return entry;
}

// The delay starts when the poller takes the timer, so that time spent behind the poller's other tasks is not counted.
// The map's node is allocated here, so that the poller needs no memory.
void TimerQueue::schedule(const std::shared_ptr<TimerEntry>& entry, std::chrono::nanoseconds delay) {
  constexpr std::chrono::years kLongestDelay{100};  // so that adding the clock's reading cannot overflow
  delay = std::clamp<std::chrono::nanoseconds>(delay, {}, kLongestDelay);
  Timers one;
  one.emplace(std::chrono::steady_clock::time_point(), entry);
  const std::error_code refusal = poller_.post([self = shared_from_this(), one = std::move(one), delay]() mutable {
    self->enqueue(one.extract(one.begin()), delay);
  });
  if (refusal) entry->call(refusal);
}

void TimerQueue::enqueue(Timers::node_type node, std::chrono::nanoseconds delay) noexcept {
  TimerEntry& entry = *node.mapped();
  node.key() = std::chrono::steady_clock::now() + delay;
  entry.position = timers_.insert(std::move(node));
  if (entry.position == timers_.begin()) set_timer_fd();
}

// A poller that refuses the task is stopping, and then empties the queue anyway. Without memory for the task, the entry
// stays until it is due.
void TimerQueue::erase_later(std::shared_ptr<TimerEntry> entry) noexcept {
  try_post(poller_, [self = shared_from_this(), entry = std::move(entry)] {
    if (entry->position) self->timers_.erase(*entry->position);
  });
}

void TimerQueue::call_first(std::error_code error) {
  constexpr std::chrono::milliseconds kRetryDelay{10};
  Timers::node_type node = timers_.extract(timers_.begin());
  TimerEntry& entry = *node.mapped();
  entry.position.reset();
  if (!entry.call(error)) enqueue(std::move(node), entry.interval.value_or(kRetryDelay));
}

// The budget does not apply: whatever a handler starts or repeats is due after `now`, so the loop is bounded.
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
  if (entry_) entry_->is_cancelled.store(true);
  const detail::TimerQueue::Handler handler = entry_ ? entry_->claim() : nullptr;
  if (!handler) return false;
  if (const auto queue = entry_->queue.lock()) queue->erase_later(entry_);
  return true;
}

}  // namespace cqpoll
