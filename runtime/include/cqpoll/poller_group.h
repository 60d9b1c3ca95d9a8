#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <system_error>
#include <vector>

#include "cqpoll/poller.h"

namespace cqpoll {

// Each hook is called on a poller's own thread, with that poller's index in its group.
struct PollerHooks {
  std::function<void(std::size_t)> on_start;  // after pinning, before the first poll
  std::function<void(std::size_t)> on_idle;   // after each poll that found no work
  std::function<void(std::size_t)> on_stop;   // after the last callback
};

struct PollerGroupOptions {
  static constexpr std::size_t kMaxPollers = 1024;

  // The name by which Runtime::group() finds the group.
  std::string tag;
  std::size_t pollers = 1;
  PollerOptions poller;

  // How long a poller spins after its last work before it sleeps. Zero is pure event mode. Ignored if
  // poller.use_polling is set.
  std::chrono::microseconds spin_for{200};
  // Give up the CPU after each poll that found no work. A poller that knows that it shares its CPU always does so, as
  // does one that is told to by PollerHandle::yield_when_idle().
  bool yield = false;

  bool pin = true;
  // Poller i is pinned to cpus[i % cpus.size()]. If the list is empty, the pollers take the allowed CPUs that have the
  // fewest pollers, counting the pollers of other processes too.
  std::vector<int> cpus;

  PollerHooks hooks;
  // If `cpus` is empty, these CPUs are chosen before other CPUs with equally many pollers. List the CPUs near the
  // device, for example.
  std::vector<int> preferred_cpus;
};

// A group of pollers, each driven by a thread of its own. Every call is safe on any thread.
class PollerGroup {
 public:
  // Starts the group. Throws Error.
  explicit PollerGroup(PollerGroupOptions options = {});
  PollerGroup(const PollerGroup&) = delete;
  PollerGroup& operator=(const PollerGroup&) = delete;
  ~PollerGroup();

  // Starts new pollers, unless the group is running. Handles to the earlier pollers stay stopped. Throws Error.
  void start();
  // Returns once the threads have ended, which may take TransportOptions::linger. Returns Errc::timed_out if a callback
  // blocks for PollerOptions::stuck_timeout.
  // In a callback it only requests the stop. In a forked child it does nothing, and returns Errc::forked.
  std::error_code stop() noexcept;
  void request_stop() noexcept;
  RunState state() const noexcept;

  const std::string& tag() const noexcept;
  std::vector<PollerHandle> pollers() const;
  // The CPU of each poller; empty if they are not pinned.
  std::vector<int> cpus() const;
  // Says which CPUs the pollers are on, and why those CPUs were chosen.
  std::string explain() const;

 private:
  friend class Runtime;
  struct State;

  // At exit, a group that `stops_last` runs until the other groups have stopped.
  PollerGroup(PollerGroupOptions options, bool stops_last);

  std::unique_ptr<State> state_;
};

}  // namespace cqpoll
