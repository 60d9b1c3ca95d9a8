#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <system_error>

#include "cqpoll/error.h"

// A callback is any code that a poller runs: a source, a task, a handler or a hook. Callbacks must not throw or block.
namespace cqpoll {

namespace detail {
class Inbox;
class PollerCore;
class Resource;
struct SourceEntry;
}  // namespace detail

// Anything that a poller can drain, arm and wait on, such as a completion queue. Only the poller calls these functions,
// except for descriptor(), which PollerHandle::add() calls on its caller's thread.
class Source {
 public:
  virtual ~Source() = default;

  // Handles at most `budget` completions, and returns how many it handled.
  virtual std::size_t drain(std::size_t budget) noexcept = 0;

  // A descriptor that becomes readable when work arrives after arm(), or -1 if the source has none. Only a poller that
  // never sleeps accepts a source without a descriptor.
  virtual int descriptor() const noexcept { return -1; }
  // Called before the poller sleeps. Returns false if the poller must not sleep now. The poller drains the source once
  // more after arming it.
  virtual bool arm() noexcept { return true; }
  // Called when the descriptor was readable. A call may be spurious.
  virtual void consume_events() noexcept {}

  // Called if the poller stops while this source is still registered. The source is not called again.
  virtual void on_stop() noexcept {}
};

// Work that can be posted to a poller without an allocation. The task must stay alive, and must not be posted again,
// until run() is called. run() may destroy the task.
class Task {
 public:
  virtual void run() noexcept = 0;

 protected:
  ~Task() = default;

 private:
  friend detail::Inbox;
  Task* next_ = nullptr;
};

// Keeps a source registered with a poller. It may outlive the poller, and may be used on any thread.
class Registration {
 public:
  Registration() noexcept;
  Registration(Registration&& other) noexcept;
  Registration& operator=(Registration&& other) noexcept;
  // Removes the source, then waits as PollerHandle::synchronize() does.
  ~Registration();

  // Removes the source. Never fails and never blocks. `done` runs once, after the source's last callback. It runs on
  // the poller, or inside this call if the poller has stopped or the source has been removed already. The queue that
  // the source polls must not be destroyed before `done` runs.
  void remove(std::function<void()> done) noexcept;

  explicit operator bool() const noexcept;

 private:
  friend class PollerHandle;
  friend std::shared_ptr<detail::Resource> resource_of(const Registration& handle);
  std::shared_ptr<detail::SourceEntry> entry_;
};

enum class RunState { running, stopping, stopped };

// Totals since the poller was made. No figure ever goes down.
struct PollerStats {
  // These three times stay zero for a poller that your own loop drives.
  std::chrono::nanoseconds busy{};
  std::chrono::nanoseconds spinning{};  // polling, and finding nothing
  std::chrono::nanoseconds asleep{};
  std::uint64_t sleeps = 0;

  std::uint64_t completions = 0;  // what the sources reported; a transport counts a turn that only sends as one
  // A histogram of turns by their number of completions: 1, 2, up to 4, and so on up to 64. The last bucket counts the
  // turns with more.
  std::array<std::uint64_t, 8> batches{};
  // How often a transport's handlers have blocked the poller for TransportOptions::stall_after.
  std::uint64_t stalls = 0;
};

// How other threads reach a poller. Every call is lock-free unless its comment says that it waits. Every call is safe
// on any thread, in any callback, and after the poller is gone. An empty handle behaves like a handle to a stopped
// poller.
class PollerHandle {
 public:
  PollerHandle() = default;

  // Registers a source. Throws Error with Errc::stopped if the poller is not running, with Errc::forked in a forked
  // child, and with Errc::cannot_sleep if the poller needs a descriptor and the source has none.
  [[nodiscard]] Registration add(std::shared_ptr<Source> source) const;

  // A task that is accepted runs exactly once, after the tasks that were accepted before it. If the task is refused,
  // the result is Errc::stopped or Errc::forked.
  std::error_code post(Task& task) const noexcept;
  std::error_code post(std::function<void()> task) const;

  // Waits until the running callback has returned and the tasks posted so far have run. If the poller is stopping,
  // waits until it has stopped. Returns false without waiting if it is called in any poller's callback, or on the
  // thread that drives this poller. Also returns false after waiting for PollerOptions::stuck_timeout.
  bool synchronize() const noexcept;

  // From now on the poller behaves as if PollerGroupOptions::yield were set. An adapter calls this if it hands its work
  // to threads that may need the poller's CPU. It does nothing to a poller that your own loop drives.
  void yield_when_idle() const noexcept;

  // Makes the poller refuse new sources and tasks. The poller stops once it has run the tasks that it had accepted.
  void request_stop() const noexcept;
  RunState state() const noexcept;
  PollerStats stats() const noexcept;

  // Whether the caller is one of this poller's callbacks.
  bool is_current() const noexcept;
  // Whether the caller is a callback of any poller.
  static bool is_any_current() noexcept;

 private:
  friend class Poller;
  friend detail::PollerCore;
  explicit PollerHandle(std::shared_ptr<detail::PollerCore> core) : core_(std::move(core)) {}

  std::shared_ptr<detail::PollerCore> core_;
};

struct PollerOptions {
  // The poller never sleeps, so its sources need no descriptor.
  bool use_polling = false;
  // The most completions that one source may handle before the other sources are polled.
  std::size_t batch = 32;
  // How long stop, exit and destructors wait for a callback that does not return, before they warn and go on.
  std::chrono::milliseconds stuck_timeout{5000};
  // Set this if the poller is driven by whichever thread of a pool is free. Between the poller's turns, synchronize()
  // then returns without waiting for another turn.
  bool changes_threads = false;
};

// Drains sources and runs tasks. A Poller has no thread of its own, so your event loop drives it:
//
//   if (poller.poll_once() == 0 && poller.prepare_to_sleep()) wait_until_readable(poller.descriptor());
//
// Each such call is one turn. Only one thread at a time may call a Poller, and never from a callback. For pollers with
// threads of their own, see PollerGroup.
class Poller {
 public:
  explicit Poller(const PollerOptions& options = {});
  Poller(const Poller&) = delete;
  Poller& operator=(const Poller&) = delete;
  // Stops the poller, running its last callbacks on this thread.
  ~Poller();

  PollerHandle handle() const noexcept { return PollerHandle(core_); }

  // Runs waiting tasks and drains each source once. Returns the amount of work done, which is 0 if there was none.
  std::size_t poll_once() noexcept;
  // Returns true if there is no work now. descriptor() then becomes readable when work arrives.
  bool prepare_to_sleep() noexcept;
  // Runs `task` at once as a callback of this poller, so that the task can send without going through the poller's
  // queue. Call poll_once() afterwards, before sleeping. Returns false, and does nothing, if the poller is not running.
  bool run_now(Task& task) noexcept;
  int descriptor() const noexcept;

 private:
  std::shared_ptr<detail::PollerCore> core_;
};

}  // namespace cqpoll
