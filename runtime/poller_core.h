#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "cqpoll/poller.h"
#include "runtime/inbox.h"
#include "runtime/system.h"

namespace cqpoll::detail {

// One source in one poller. It carries its own two tasks, so a remove needs no memory and cannot be dropped.
// The Registration owns it until the remove is queued, and the remove task after that.
struct Membership {
  struct Step final : Task {
    Step(Membership& of, void (PollerCore::*does)(Membership&)) : membership(of), action(does) {}
    void run() noexcept override;

    Membership& membership;
    void (PollerCore::*action)(Membership&);
  };

  Membership(std::shared_ptr<PollerCore> in, std::shared_ptr<Source> of);

  const std::shared_ptr<PollerCore> poller;
  std::shared_ptr<Source> source;
  UniqueFd descriptor;  // a duplicate, as sources may share one and epoll takes each number once
  std::atomic<bool> removed{false};
  std::function<void()> on_removed;
  Step join;
  Step leave;
};

// The state behind a Poller, kept alive by its handles and registrations.
class PollerCore : public std::enable_shared_from_this<PollerCore> {
 public:
  explicit PollerCore(const PollerOptions& options);

  // The poller whose callback this thread is in, if any.
  static inline constinit thread_local PollerCore* current = nullptr;

  // Any thread.
  PollerHandle handle() { return PollerHandle(shared_from_this()); }
  std::unique_ptr<Membership> add(std::shared_ptr<Source> source);
  static void remove(std::unique_ptr<Membership> membership) noexcept;
  bool post(Task& task, Inbox::Admit admit = Inbox::Admit::while_running) noexcept;
  bool synchronize() noexcept;
  void request_stop() noexcept;
  RunState state() const noexcept { return inbox_.state(); }
  int descriptor() const noexcept { return epoll_.get(); }

  // The driving thread, with `current` set.
  void note_driver() noexcept;
  std::size_t poll_once() noexcept {
    std::size_t work = 0;
    if (armed_ || !inbox_.is_quiet()) [[unlikely]] {
      work = attend_inbox();
    }
    return work + drain_sources();
  }
  bool prepare_to_sleep() noexcept;

 private:
  friend Membership;
  class Barrier;

  std::size_t drain_sources() noexcept {
    std::size_t work = 0;
    for (Membership* member : members_) {
      if (!member->removed.load()) work += member->source->drain(options_.batch);
    }
    return work;
  }
  std::size_t attend_inbox() noexcept;
  std::size_t run_tasks(std::size_t budget) noexcept;
  void consume_events() noexcept;
  void stop() noexcept;
  void join(Membership& membership);
  void leave(Membership& membership);
  void unwatch(Membership& membership) noexcept;
  void wake() const noexcept;

  Inbox inbox_;
  const PollerOptions options_;
  const UniqueFd epoll_;
  const UniqueFd doorbell_;
  std::atomic<const void*> driver_{nullptr};  // identifies the thread that polled last

  // The poller's own. Only tasks change the list, so no callback does while it is walked.
  std::vector<Membership*> members_;
  bool armed_ = false;

  // For threads in synchronize().
  std::mutex mutex_;
  std::condition_variable progress_;
  bool stuck_ = false;
};

}  // namespace cqpoll::detail
