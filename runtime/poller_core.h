#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <string>

#include "cqpoll/poller.h"
#include "runtime/inbox.h"
#include "runtime/lingering_source.h"
#include "runtime/poller_counters.h"
#include "runtime/process.h"
#include "runtime/resource.h"
#include "runtime/system.h"

namespace cqpoll::detail {

// One source in one poller. The entry contains the two tasks that attach and detach it, and its own list nodes, so
// neither needs memory or can fail.
struct SourceEntry final : Resource, std::enable_shared_from_this<SourceEntry> {
  struct EntryTask final : Task {
    EntryTask(SourceEntry& owner, void (PollerCore::*method)(SourceEntry&)) : entry(owner), action(method) {}
    void run() noexcept override;

    SourceEntry& entry;
    void (PollerCore::*action)(SourceEntry&);
  };

  SourceEntry(std::shared_ptr<PollerCore> core, std::shared_ptr<Source> added);

  // Any thread. These implement Registration::remove() and Registration's destructor.
  void remove(std::function<void()> done) noexcept;
  void release(const ReleaseToken& token) noexcept override;
  // Destroys the source and calls `on_removed`. Call it only when the poller will not call the source again.
  void finish_removal() noexcept;

  const std::shared_ptr<PollerCore> poller;
  std::shared_ptr<Source> source;
  // A duplicate of the source's descriptor, because sources may share a descriptor and epoll takes each number only
  // once.
  UniqueFd descriptor;
  std::atomic<bool> removed{false};
  std::function<void()> on_removed;
  std::shared_ptr<SourceEntry> self;  // keeps the entry alive from remove() until finish_removal()
  std::list<SourceEntry*> unused_nodes{this, this};
  EntryTask attach;
  EntryTask detach;
};

// The state behind a Poller. The poller's handles and registrations keep it alive. The functions that run in a turn are
// defined in poller_loop.cc, and those that stop or abandon the poller in poller_stop.cc.
class PollerCore final : public ExitForkListener, public std::enable_shared_from_this<PollerCore> {
 public:
  explicit PollerCore(const PollerOptions& options);

  // The poller whose callback this thread is running, or null.
  static constinit thread_local PollerCore* current;
  // Set on a thread that a stopping poller may be waiting for, and that must therefore not wait for a poller.
  static constinit thread_local bool is_blocking_thread;
  // Set during linger_after_abandon().
  static constinit thread_local bool is_lingering_at_exit;

  // Any thread may call this first group.
  PollerHandle handle() { return PollerHandle(shared_from_this()); }
  // Returns null if the poller is not running. Throws Error.
  std::shared_ptr<SourceEntry> add(std::shared_ptr<Source> source);
  // Both return false if the task is refused. The function is moved out of `task` only if it is accepted.
  bool post(std::function<void()>& task, Inbox::Admit admit = Inbox::Admit::while_running);
  bool post(Task& task, Inbox::Admit admit = Inbox::Admit::while_running) noexcept;
  bool synchronize() noexcept;
  void request_stop() noexcept;
  void yield_when_idle() noexcept { yields_when_idle_.store(true); }
  bool yields_when_idle() const noexcept { return yields_when_idle_.load(); }
  RunState state() const noexcept { return inbox_.state(); }
  // When a thread that began to wait for the poller at `wait_start` gives up. Lingering turns move the deadline on.
  std::chrono::steady_clock::time_point stuck_deadline(std::chrono::steady_clock::time_point wait_start) const noexcept;
  int descriptor() const noexcept { return epoll_.get(); }
  PollerCounters& counters() noexcept { return counters_; }
  static void note_stall(const PollerHandle& poller) noexcept { poller.core_->counters_.note_stall(); }
  // For a resource that has just told the poller to stop calling it. Returns true once none of the resource's callbacks
  // can still be running. If it cannot wait for that, it returns false, and a copy of `token` is kept until then.
  static bool wait_or_hold(const PollerHandle& poller, const Resource::ReleaseToken& token) noexcept;
  template <class AnyTask>
  static bool post_until_stopped(const PollerHandle& poller, AnyTask& task) {
    return poller.core_ && poller.core_->post(task, Inbox::Admit::until_stopped);
  }
  // These two say why a task or a source was refused.
  Errc refusal() const noexcept { return generation_.is_inherited() ? Errc::forked : Errc::stopped; }
  static Error refusal_of(const PollerHandle& poller, const std::string& what);

  // For a poller that cannot be stopped in the ordinary way. The poller counts as stopped from now on, and starts no
  // more callbacks. Its sources and waiting tasks are left as they are.
  void abandon() noexcept;
  bool is_abandoned() const noexcept { return abandoned_.load(); }
  // For the exiting thread, once no other thread is in a turn of the abandoned poller. Lets the sources linger.
  void linger_after_abandon() noexcept;

  // Only a poller that the host drives is registered as a listener. The host's thread may never poll again, so at exit
  // the poller is abandoned.
  void begin_exit() noexcept override { abandon(); }
  void finish_exit() noexcept override;
  void on_fork() noexcept override;

  // Only the thread that drives the poller may use this last group, and it must have set `current`.

  // This store is sequentially consistent, as is the store in abandon(). So either the turn sees that the poller is
  // abandoned, or finish_exit() sees that a turn is under way.
  void begin_turn() noexcept { polling_thread_.store(this_thread() | kInTurn); }
  // Release: a thread that sees that the turn is over also sees what the turn did.
  void end_turn() noexcept {
    polling_thread_.store(options_.changes_threads ? 0 : this_thread(), std::memory_order_release);
  }
  // Only poller_loop.cc may call this function, which is defined and inlined there.
  inline std::size_t poll_once() noexcept;
  bool prepare_to_sleep() noexcept;
  // Set when a callback destroys the Poller. The turn that is under way then finishes the stop, and drops this pointer.
  std::shared_ptr<PollerCore> self_until_turn_ends;

 private:
  friend SourceEntry;
  class Barrier;

  // Tasks have a budget too, so that a flood of tasks cannot starve the sources.
  static constexpr std::size_t kTasksPerTurn = 256;
  static constexpr std::uintptr_t kInTurn = 1;
  static std::uintptr_t this_thread() noexcept { return reinterpret_cast<std::uintptr_t>(&current); }

  inline std::size_t drain_sources() noexcept;
  void leak_sources() noexcept;
  std::size_t process_inbox() noexcept;
  std::size_t run_tasks(std::size_t budget) noexcept;
  void consume_events() noexcept;
  void finish_stop() noexcept;
  bool run_lingering_turn() noexcept;
  void attach(SourceEntry& entry);
  void detach(SourceEntry& entry);
  void unwatch(SourceEntry& entry) noexcept;
  void wake() const noexcept;

  Inbox inbox_;
  const PollerOptions options_;
  const UniqueFd epoll_;
  const UniqueFd wake_fd_;
  const ForkGeneration generation_;
  std::atomic<bool> abandoned_{false};
  std::atomic<bool> yields_when_idle_{false};
  // The thread that polled last, plus kInTurn during a turn. It is 0 before the first turn, and between the turns of a
  // poller that changes threads.
  std::atomic<std::uintptr_t> polling_thread_{0};
  std::atomic<std::chrono::steady_clock::time_point> last_lingering_turn_{};

  // Only the driving thread uses these. Only the attach and detach tasks change the list, so it never changes under a
  // source's callback.
  std::list<SourceEntry*> sources_;
  std::list<SourceEntry*> lingering_sources_;  // those of the sources that are LingeringSources
  bool armed_ = false;  // the sources may have been armed, so the next turn must consume their events
  PollerCounters counters_;

  // Threads in synchronize() wait on these.
  std::mutex mutex_;
  std::condition_variable progress_;
  bool stuck_ = false;  // a wait has timed out, and the poller has made no progress since
};

}  // namespace cqpoll::detail
