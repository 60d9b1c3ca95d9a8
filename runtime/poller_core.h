#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "cqpoll/poller.h"
#include "runtime/inbox.h"
#include "runtime/poller_counters.h"
#include "runtime/process.h"
#include "runtime/resource.h"
#include "runtime/system.h"

namespace cqpoll::detail {

// One source in one poller. It carries its own two tasks, so a remove needs no memory and cannot be dropped.
struct SourceEntry final : Resource, std::enable_shared_from_this<SourceEntry> {
  struct Step final : Task {
    Step(SourceEntry& of, void (PollerCore::*does)(SourceEntry&)) : membership(of), action(does) {}
    void run() noexcept override;

    SourceEntry& membership;
    void (PollerCore::*action)(SourceEntry&);
  };

  SourceEntry(std::shared_ptr<PollerCore> in, std::shared_ptr<Source> of);

  // Any thread: Registration::remove(), and its destructor.
  void remove(std::function<void()> done) noexcept;
  void release(const ReleaseToken& hold) noexcept override;
  // Once the poller has let go of the source.
  void finish_removal() noexcept;

  const std::shared_ptr<PollerCore> poller;
  std::shared_ptr<Source> source;
  UniqueFd descriptor;  // a duplicate, as sources may share one and epoll takes each number once
  std::atomic<bool> removed{false};
  std::function<void()> on_removed;
  std::shared_ptr<SourceEntry> self;  // from the remove until it is finished
  Step join;
  Step leave;
};

// The state behind a Poller, kept alive by its handles and registrations.
class PollerCore final : public ExitForkListener, public std::enable_shared_from_this<PollerCore> {
 public:
  explicit PollerCore(const PollerOptions& options);

  // The poller whose callback this thread is in, if any.
  static inline constinit thread_local PollerCore* current = nullptr;

  // Any thread.
  PollerHandle handle() { return PollerHandle(shared_from_this()); }
  std::shared_ptr<SourceEntry> add(std::shared_ptr<Source> source);
  // Leaves `task` with the caller if it is refused.
  bool post(std::function<void()>& task, Inbox::Admit admit = Inbox::Admit::while_running);
  bool post(Task& task, Inbox::Admit admit = Inbox::Admit::while_running) noexcept;
  bool synchronize() noexcept;
  void request_stop() noexcept;
  RunState state() const noexcept { return inbox_.state(); }
  int descriptor() const noexcept { return epoll_.get(); }
  PollerCounters& meter() noexcept { return meter_; }
  static void note_stall(const PollerHandle& poller) noexcept { poller.core_->meter_.note_stall(); }
  // For what has just told the poller to call it no more. Returns true once no such callback is running; or false,
  // having arranged for `hold` to be kept until then.
  static bool wait_or_hold(const PollerHandle& poller, const Resource::ReleaseToken& hold) noexcept;
  // Why something was refused.
  Errc refusal() const noexcept { return generation_.is_inherited() ? Errc::forked : Errc::stopped; }
  static Error refusal_of(const PollerHandle& poller, const std::string& what);

  // For a poller that cannot be stopped in order: it counts as stopped, and starts no more callbacks. Its sources and
  // waiting tasks are left as they are.
  void abandon() noexcept;
  bool is_abandoned() const noexcept { return abandoned_.load(); }

  // For a poller that the host drives: the host's thread may never call it again, so it is abandoned.
  void begin_exit() noexcept override { abandon(); }
  void finish_exit() noexcept override;
  void on_fork() noexcept override;

  // The driving thread, with `current` set.
  // Sequentially consistent, as is abandon(): either the turn finds the poller abandoned, or finish_exit() finds the
  // turn.
  void begin_turn() noexcept { driver_.store(this_thread() | kInTurn); }
  // Release: whoever sees the turn over sees what it did.
  void end_turn() noexcept { driver_.store(options_.changes_threads ? 0 : this_thread(), std::memory_order_release); }
  std::size_t poll_once() noexcept {
    std::size_t work = 0;
    if (armed_ || !inbox_.is_quiet()) [[unlikely]] {
      work = attend_inbox();
    }
    return work + drain_sources();
  }
  bool prepare_to_sleep() noexcept;
  // Set when a callback destroys the Poller: the turn then has to finish the stop, and let go.
  std::shared_ptr<PollerCore> orphan;

 private:
  friend SourceEntry;
  class Barrier;

  static constexpr std::uintptr_t kInTurn = 1;
  static std::uintptr_t this_thread() noexcept { return reinterpret_cast<std::uintptr_t>(&current); }

  std::size_t drain_sources() noexcept {
    std::size_t work = 0;
    for (SourceEntry* member : members_) {
      if (!member->removed.load()) work += member->source->drain(options_.batch);
    }
    if (work != 0) meter_.note_batch(work);
    return work;
  }
  std::size_t attend_inbox() noexcept;
  std::size_t run_tasks(std::size_t budget) noexcept;
  void consume_events() noexcept;
  void stop() noexcept;
  void join(SourceEntry& membership);
  void leave(SourceEntry& membership);
  void unwatch(SourceEntry& membership) noexcept;
  void wake() const noexcept;

  Inbox inbox_;
  const PollerOptions options_;
  const UniqueFd epoll_;
  const UniqueFd wake_fd_;
  const ForkGeneration generation_;
  std::atomic<bool> abandoned_{false};
  std::atomic<std::uintptr_t> driver_{0};  // the thread that polled last, and kInTurn

  // The poller's own. Only tasks change the list, so no callback does while it is walked.
  std::vector<SourceEntry*> members_;
  bool armed_ = false;
  PollerCounters meter_;

  // For threads in synchronize().
  std::mutex mutex_;
  std::condition_variable progress_;
  bool stuck_ = false;
};

}  // namespace cqpoll::detail
