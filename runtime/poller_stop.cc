// How a poller stops, and what exit() does for a poller that cannot be stopped.
#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "runtime/log.h"
#include "runtime/poller_core.h"

namespace cqpoll::detail {

// Runs the accepted tasks, lets the sources linger, tells them of the stop, and runs the tasks that were posted in the
// meantime.
void PollerCore::finish_stop() noexcept {
  for (;;) {
    if (run_tasks(kTasksPerTurn) == 0) break;
  }
  while (!abandoned_.load() && run_lingering_turn()) run_tasks(kTasksPerTurn);

  const std::list<SourceEntry*> sources = std::exchange(sources_, {});
  for (SourceEntry* entry : sources) {
    if (!abandoned_.load()) std::erase(lingering_sources_, entry);
    if (!entry->removed.load() && !abandoned_.load()) entry->source->on_stop();
    unwatch(*entry);
  }
  for (;;) {
    if (inbox_.try_finish_stop() || abandoned_.load()) break;
    run_tasks(kTasksPerTurn);
  }
  const std::lock_guard lock(mutex_);
  stuck_ = false;
  progress_.notify_all();
}

// Returns false if no source needs another turn. The sources are not armed, so an idle turn ends in a short sleep.
bool PollerCore::run_lingering_turn() noexcept {
  bool is_any_lingering = false;
  std::size_t work = 0;
  for (SourceEntry* entry : lingering_sources_) {
    if (entry->removed.load() || !static_cast<LingeringSource&>(*entry->source).linger()) continue;
    is_any_lingering = true;
    work += entry->source->drain(options_.batch);
  }
  if (!is_any_lingering) return false;
  last_lingering_turn_.store(std::chrono::steady_clock::now());
  if (work == 0) std::this_thread::sleep_for(std::chrono::microseconds(50));
  return true;
}

std::chrono::steady_clock::time_point PollerCore::stuck_deadline(
    std::chrono::steady_clock::time_point wait_start) const noexcept {
  return std::max(wait_start, last_lingering_turn_.load()) + options_.stuck_timeout;
}

void PollerCore::abandon() noexcept {
  abandoned_.store(true);
  if (inbox_.abandon()) wake();
  const std::lock_guard lock(mutex_);
  progress_.notify_all();
}

void PollerCore::finish_exit() noexcept {
  const auto deadline = std::chrono::steady_clock::now() + options_.stuck_timeout;
  while ((polling_thread_.load() & kInTurn) != 0 && polling_thread_.load() != (this_thread() | kInTurn)) {
    if (std::chrono::steady_clock::now() > deadline) {
      log_warning("a poller's callback is blocking; exiting without it");
      return;
    }
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  linger_after_abandon();
}

// Any later turn of the host's thread sees that the poller is abandoned, and touches neither these sources nor the
// inbox's tasks.
void PollerCore::linger_after_abandon() noexcept {
  if (lingering_sources_.empty()) return;
  PollerCore* const previous = std::exchange(current, this);
  is_lingering_at_exit = true;
  for (SourceEntry* entry : lingering_sources_) {
    if (!entry->removed.load()) static_cast<LingeringSource&>(*entry->source).on_abandoned();
  }
  inbox_.run_only([](Task& task) { return dynamic_cast<LingeringTask*>(&task) != nullptr; });
  for (;;) {
    if (!run_lingering_turn()) break;
  }
  is_lingering_at_exit = false;
  current = previous;
}

}  // namespace cqpoll::detail
