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

// Each is called on a poller's own thread, with that poller's index in its group.
struct PollerHooks {
  std::function<void(std::size_t)> on_start;  // after pinning, before the first poll
  std::function<void(std::size_t)> on_idle;   // after each poll that found no work
  std::function<void(std::size_t)> on_stop;   // after the last callback
};

struct PollerGroupOptions {
  static constexpr std::size_t kMaxPollers = 1024;

  // Chooses the group in a Runtime.
  std::string tag;
  std::size_t pollers = 1;
  PollerOptions poller;

  // Unless poller.use_polling is set: how long to spin after the last work before sleeping. Zero is pure event mode.
  std::chrono::microseconds spin_for{200};
  // Give up the CPU after each poll that found no work. Always done by a poller that knows it shares its CPU.
  bool yield = false;

  bool pin = true;
  // Poller i goes to cpus[i % size]. If empty: the allowed CPUs that the fewest pollers of any process are on.
  std::vector<int> cpus;

  PollerHooks hooks;
  // Where `cpus` is empty, these are taken first among equally used ones: those near the device, say.
  std::vector<int> preferred_cpus;
};

// Pollers, each driven by a thread of its own. Every call is safe on any thread.
class PollerGroup {
 public:
  // Starts the group. Throws Error.
  explicit PollerGroup(PollerGroupOptions options = {});
  PollerGroup(const PollerGroup&) = delete;
  PollerGroup& operator=(const PollerGroup&) = delete;
  ~PollerGroup();

  // Starts new pollers, unless the group is running. Handles to the earlier ones stay stopped. Throws Error.
  void start();
  // Returns once the threads have ended, or with Errc::timed_out after PollerOptions::stuck_timeout.
  // In a callback it only requests the stop. In a forked child it does nothing, and returns Errc::forked.
  std::error_code stop() noexcept;
  void request_stop() noexcept;
  RunState state() const noexcept;

  const std::string& tag() const noexcept;
  std::vector<PollerHandle> pollers() const;
  // The CPU of each poller; empty if they are not pinned.
  std::vector<int> cpus() const;
  // Why those.
  std::string explain() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace cqpoll
