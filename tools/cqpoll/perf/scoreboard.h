#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>

#include "tools/cqpoll/perf/report.h"

namespace cqpoll::tool {

// The flows start nothing more once this is set.
inline constinit std::atomic<bool> time_is_up{false};

// What the flows, on their pollers, tell the main thread.
class Scoreboard {
 public:
  // One for each poller, so that recording takes no lock.
  Latencies& latencies_of_this_thread() {
    const std::lock_guard lock(mutex_);
    return latencies_[std::this_thread::get_id()];
  }

  void note_error(const std::string& what, std::uint64_t count) {
    const std::lock_guard lock(mutex_);
    if (errors_ == 0) first_error_ = what;
    errors_ += count;
    changed_.notify_all();
  }

  void note_finished() {
    const std::lock_guard lock(mutex_);
    ++finished_;
    changed_.notify_all();
  }

  // Returns whether all flows have finished, or one has failed.
  bool wait_for_end(std::size_t flows, std::chrono::steady_clock::time_point until) {
    std::unique_lock lock(mutex_);
    return changed_.wait_until(lock, until, [&] { return finished_ == flows || errors_ != 0; });
  }

  // Once the pollers have stopped.
  void copy_to(PerfResult& result) const {
    result.errors = errors_;
    result.first_error = first_error_;
    for (const auto& [thread, latencies] : latencies_) result.round_trips.merge(latencies);
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::thread::id, Latencies> latencies_;
  std::size_t finished_ = 0;
  std::uint64_t errors_ = 0;
  std::string first_error_;
};

}  // namespace cqpoll::tool
