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

// Anything that can be drained, armed and waited on. All but descriptor() are called by the poller alone.
class Source {
 public:
  virtual ~Source() = default;

  // Handles at most `budget` completions, and returns how many.
  virtual std::size_t drain(std::size_t budget) noexcept = 0;

  // Becomes readable when work arrives after arm(). -1 if there is none; only a spinning poller takes such a source.
  virtual int descriptor() const noexcept { return -1; }
  // Returns false if the poller may not sleep now. The poller drains once more afterwards.
  virtual bool arm() noexcept { return true; }
  // The descriptor was readable. May be spurious.
  virtual void consume_events() noexcept {}

  // The poller is stopping with this source still in it. Nothing is called after this.
  virtual void on_stop() noexcept {}
};

// Work that can be handed to a poller without an allocation. It must stay alive, and not be posted again, until run()
// is called, which may destroy it.
class Task {
 public:
  virtual void run() noexcept = 0;

 protected:
  ~Task() = default;

 private:
  friend detail::Inbox;
  Task* next_ = nullptr;
};

// A source's place in a poller. May outlive the poller, and be used on any thread.
class Registration {
 public:
  Registration() noexcept;
  Registration(Registration&& other) noexcept;
  Registration& operator=(Registration&& other) noexcept;
  // Removes the source, then waits as PollerHandle::synchronize() does.
  ~Registration();

  // Never fails and never blocks. `done` runs once, after the source's last callback: on the poller, or here and now
  // if the poller has stopped or the source is removed already. Only then may what the source polls be destroyed.
  void remove(std::function<void()> done) noexcept;

  explicit operator bool() const noexcept;

 private:
  friend class PollerHandle;
  friend std::shared_ptr<detail::Resource> resource_of(const Registration& handle);
  std::shared_ptr<detail::SourceEntry> membership_;
};

enum class RunState { running, stopping, stopped };

// Since the poller was made. Each figure only grows.
struct PollerStats {
  // All three stay zero for a poller that your own loop drives.
  std::chrono::nanoseconds busy{};
  std::chrono::nanoseconds spinning{};  // polling, and finding nothing
  std::chrono::nanoseconds asleep{};
  std::uint64_t sleeps = 0;

  std::uint64_t completions = 0;  // what the sources reported; a transport counts a turn that only sends as one
  // Turns that handled 1 completion, 2, up to 4, and so on to 64; the last counts larger ones.
  std::array<std::uint64_t, 8> batches{};
  // How often a transport's handlers have kept it for TransportOptions::stall_after.
  std::uint64_t stalls = 0;
};

// How other threads reach a poller. Every call is lock-free unless it says that it waits, and safe on any thread, in
// any callback, and after the poller is gone. An empty handle acts as one to a stopped poller.
class PollerHandle {
 public:
  PollerHandle() = default;

  // Throws Error: Errc::stopped unless the poller is running, Errc::forked or Errc::cannot_sleep.
  [[nodiscard]] Registration add(std::shared_ptr<Source> source) const;

  // A task that is accepted runs exactly once, after those that were accepted before it. Otherwise: Errc::stopped or
  // Errc::forked.
  std::error_code post(Task& task) const noexcept;
  std::error_code post(std::function<void()> task) const;

  // Waits until the callback that is running has returned and the tasks posted so far have run; or, if the poller is
  // stopping, until it has stopped. Returns false, without waiting, in any poller's callback and on the thread that
  // drives this one; and also after PollerOptions::stuck_timeout.
  bool synchronize() const noexcept;

  // Refuses new sources and tasks from now on. The poller stops once it has run those that it accepted.
  void request_stop() const noexcept;
  RunState state() const noexcept;
  PollerStats stats() const noexcept;

  // Whether the caller is one of this poller's callbacks.
  bool is_current() const noexcept;
  // The same for any poller.
  static bool is_any_current() noexcept;

 private:
  friend class Poller;
  friend detail::PollerCore;
  explicit PollerHandle(std::shared_ptr<detail::PollerCore> core) : core_(std::move(core)) {}

  std::shared_ptr<detail::PollerCore> core_;
};

struct PollerOptions {
  // Never sleep. Sources then need no descriptor.
  bool use_polling = false;
  // The most completions that one source may handle before the others have their turn.
  std::size_t batch = 32;
  // How long stop, exit and destructors wait for a callback that does not return, before they warn and go on.
  std::chrono::milliseconds stuck_timeout{5000};
  // It is driven by whichever thread of a pool is free. Between its turns, synchronize() then waits for none.
  bool changes_threads = false;
};

// Drains sources and runs tasks. It has no thread: a PollerGroup drives it, or your own event loop does:
//
//   if (poller.poll_once() == 0 && poller.prepare_to_sleep()) wait_until_readable(poller.descriptor());
//
// One thread at a time may call these, and never from a callback.
class Poller {
 public:
  explicit Poller(const PollerOptions& options = {});
  Poller(const Poller&) = delete;
  Poller& operator=(const Poller&) = delete;
  // Stops the poller, running its last callbacks on this thread.
  ~Poller();

  PollerHandle handle() const noexcept { return PollerHandle(core_); }

  // Runs waiting tasks and drains each source once. Returns how much work there was.
  std::size_t poll_once() noexcept;
  // Returns true if there is no work, and descriptor() will become readable when there is.
  bool prepare_to_sleep() noexcept;
  // Runs `task` as a callback, so that it can send with no hop; poll_once() must follow before any sleep. Returns
  // false, and does nothing, unless the poller is running.
  bool run_now(Task& task) noexcept;
  int descriptor() const noexcept;

 private:
  std::shared_ptr<detail::PollerCore> core_;
};

}  // namespace cqpoll
