// Everything that runs in a poller's turn, and the two ways to drive turns: run_poller_loop() on a thread of a
// PollerGroup, and Poller's methods on a thread of the host's. The code is in one file so that the hot path is inlined.
#include "runtime/poller_loop.h"

#include <poll.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <span>
#include <utility>

#include "runtime/processor.h"

namespace cqpoll::detail {
namespace {

// Decides when an idle poller has spun for long enough. It never reads the clock while the poller is busy, and reads it
// only in every 64th idle turn unless the turns are slow.
class SpinBudget {
 public:
  explicit SpinBudget(std::chrono::microseconds length) : length_(length) {}

  void reset() {
    idle_turns_ = 0;
    has_read_clock_ = false;
  }

  // Call this once in each idle turn.
  bool is_exhausted(bool turns_are_slow) {
    if (length_.count() == 0) return true;
    if (++idle_turns_ % 64 != 0 && !turns_are_slow) return false;
    const auto now = std::chrono::steady_clock::now();
    if (!std::exchange(has_read_clock_, true)) idle_since_ = now;
    return std::chrono::duration_cast<std::chrono::microseconds>(now - idle_since_) >= length_;
  }

 private:
  const std::chrono::microseconds length_;
  std::uint64_t idle_turns_ = 0;
  bool has_read_clock_ = false;
  std::chrono::steady_clock::time_point idle_since_;
};

void sleep_until_woken(PollerCore& poller) {
  pollfd wait{poller.descriptor(), POLLIN, 0};
  poller.counters().begin_sleep();
  ::poll(&wait, 1, -1);
  poller.counters().end_sleep();
}

// Marks this thread as inside the poller, for the length of one call of a Poller method.
class TurnGuard {
 public:
  explicit TurnGuard(PollerCore& core) : core_(core), previous_(std::exchange(PollerCore::current, &core)) {
    core.begin_turn();
  }
  ~TurnGuard() {
    if (core_.self_until_turn_ends) [[unlikely]] {
      stop_destroyed_poller();
    } else {
      end_turn();
    }
  }

 private:
  void end_turn() {
    core_.end_turn();
    PollerCore::current = previous_;
  }
  // A callback has destroyed the Poller during this turn, so the stop that the destructor requested is run here.
  [[gnu::noinline]] void stop_destroyed_poller() {
    const std::shared_ptr<PollerCore> keep_alive = std::move(core_.self_until_turn_ends);
    core_.poll_once();
    end_turn();
  }

  PollerCore& core_;
  PollerCore* const previous_;
};

}  // namespace

void run_poller_loop(PollerCore& poller, const PollerGroupOptions& options, std::size_t index) noexcept {
  const auto& on_idle = options.hooks.on_idle;
  const bool may_sleep = !options.poller.use_polling;
  SpinBudget spin(options.spin_for);
  // A reply often comes within this many idle turns, and would wait for the end of a spin hint.
  constexpr std::uint64_t kTurnsWithoutHint = 128;
  std::uint64_t idle_turns = 0;
  poller.counters().start_timing();
  for (;;) {
    const bool is_idle = poller.poll_once() == 0;
    poller.counters().note_turn(is_idle);
    if (!is_idle) {
      spin.reset();
      idle_turns = 0;
      continue;
    }
    if (poller.state() == RunState::stopped) return;
    if (on_idle) on_idle(index);
    const bool yield = poller.yields_when_idle();
    if (may_sleep && spin.is_exhausted(yield || on_idle)) {
      if (poller.prepare_to_sleep()) {
        sleep_until_woken(poller);
      } else {
        spin.reset();
      }
    } else if (yield) {
      ::sched_yield();
    } else if (++idle_turns > kTurnsWithoutHint) {
      spin_hint();
    }
  }
}

inline std::size_t PollerCore::poll_once() noexcept {
  std::size_t work = 0;
  if (armed_ || !inbox_.is_idle()) [[unlikely]] {
    work = process_inbox();
  }
  return work + drain_sources();
}

inline std::size_t PollerCore::drain_sources() noexcept {
  std::size_t work = 0;
  for (SourceEntry* entry : sources_) {
    if (!entry->removed.load()) work += entry->source->drain(options_.batch);
  }
  if (work != 0) counters_.note_batch(work);
  return work;
}

// The part of a turn that a busy poller usually skips: waking up, running tasks, and stopping.
[[gnu::noinline]] std::size_t PollerCore::process_inbox() noexcept {
  if (abandoned_.load()) {
    leak_sources();
    return 0;
  }
  if (armed_) {
    armed_ = false;
    inbox_.wake_up();
    consume_events();
  }
  const RunState state = inbox_.state();
  if (state == RunState::running) return run_tasks(kTasksPerTurn);
  if (state == RunState::stopped) {
    if (abandoned_.load()) leak_sources();  // abandon() ran after the check above
    return 0;
  }
  finish_stop();
  return 1;
}

// Empties the list, so that an abandoned poller calls no source again, and keeps the entries reachable.
void PollerCore::leak_sources() noexcept {
  if (!sources_.empty()) leak(std::make_shared<std::list<SourceEntry*>>(std::exchange(sources_, {})));
}

std::size_t PollerCore::run_tasks(std::size_t budget) noexcept {
  inbox_.collect();
  std::size_t count = 0;
  while (count < budget && !abandoned_.load()) {
    Task* task = inbox_.pop();
    if (task == nullptr) break;
    task->run();
    ++count;
  }
  return count;
}

void PollerCore::consume_events() noexcept {
  std::array<epoll_event, 64> events{};
  const int count = ::epoll_wait(epoll_.get(), events.data(), static_cast<int>(events.size()), 0);
  for (const epoll_event& event : std::span(events).first(static_cast<std::size_t>(std::max(count, 0)))) {
    const int fd = event.data.fd;
    if (fd == wake_fd_.get()) {
      eventfd_t wake_ups = 0;
      ::eventfd_read(fd, &wake_ups);
    }
    for (SourceEntry* entry : sources_) {
      if (entry->descriptor.get() == fd && !entry->removed.load()) entry->source->consume_events();
    }
  }
}

bool PollerCore::prepare_to_sleep() noexcept {
  if (options_.use_polling || !inbox_.is_idle()) return false;
  armed_ = true;
  for (SourceEntry* entry : sources_) {
    if (!entry->removed.load() && !entry->source->arm()) return false;
  }
  // A completion that was queued just before the arming raises no event, so poll again before sleeping.
  if (drain_sources() != 0 || !inbox_.try_fall_asleep()) return false;
  counters_.note_sleep();
  return true;
}

}  // namespace cqpoll::detail

namespace cqpoll {

std::size_t Poller::poll_once() noexcept {
  const detail::TurnGuard turn(*core_);
  return core_->poll_once();
}

bool Poller::prepare_to_sleep() noexcept {
  const detail::TurnGuard turn(*core_);
  return core_->prepare_to_sleep();
}

bool Poller::run_now(Task& task) noexcept {
  const detail::TurnGuard turn(*core_);
  if (core_->is_abandoned() || core_->state() != RunState::running) return false;
  task.run();
  return true;
}

}  // namespace cqpoll
