#include "transport/adapters/asio/context_poller.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <boost/asio/defer.hpp>
#include <boost/asio/post.hpp>
#include <thread>
#include <utility>

namespace cqpoll::detail {

namespace {

// This many empty polls take about a microsecond, during which the context's other handlers wait.
constexpr int kMaxPollsPerTurn = 64;

PollerOptions on_any_thread(PollerOptions options) {
  options.changes_threads = true;
  return options;
}

}  // namespace

ContextPoller::ContextPoller(boost::asio::io_context& context, const PollerGroupOptions& options)
    : executor_(context.get_executor()),
      options_(options),
      poller_(std::in_place, on_any_thread(options.poller)),
      handle_(poller_->handle()) {
  // A poller that never sleeps registers no descriptor, because a context with no descriptor and no timer makes no
  // system call between its handlers.
  if (!options.poller.use_polling)
    descriptor_.emplace(context, ::fcntl(poller_->descriptor(), F_DUPFD_CLOEXEC, STDERR_FILENO + 1));
}

// A callback cannot wait for the lock, which its own turn holds, and that turn finishes the stop. At exit the poller
// has been abandoned, and the holder of the lock may never return.
void ContextPoller::stop() noexcept {
  if (generation_.is_inherited()) return;
  handle_.request_stop();
  while (!try_lock()) {
    if (handle_.is_current() || is_exiting()) return;
    std::this_thread::yield();
  }
  descriptor_.reset();
  is_asleep_ = false;
  poller_.reset();
  unlock();
}

bool ContextPoller::try_run_now(Task& task) {
  if (!try_lock()) return false;
  const bool has_run = poller_ && poller_->run_now(task);
  wake();
  unlock();
  return has_run;
}

void ContextPoller::poll_for(int milliseconds) {
  if (!try_lock()) {
    std::this_thread::yield();
    return;
  }
  const bool is_idle = poller_ && poller_->poll_once() == 0;
  if (is_idle && milliseconds != 0) {
    if (has_spun_enough() && poller_->prepare_to_sleep()) {
      pollfd readable{poller_->descriptor(), POLLIN, 0};
      ::poll(&readable, 1, milliseconds);
    }
    if (options_.yield) std::this_thread::yield();
  } else {
    idle_since_.reset();
  }
  wake();
  unlock();
}

// is_current() comes first, because only the poller's own callbacks hold the lock that guards the other members.
bool ContextPoller::can_complete_after_turn(const AsyncOperation& operation) const {
  return handle_.is_current() && is_in_turn_ && !ended_ && operation.context_work &&
         operation.context_work->get_executor() == executor_;
}

// Unlike post(), defer() marks the turn as a continuation, so the context does not wake another thread to run it.
void ContextPoller::defer_turn(std::shared_ptr<ContextPoller> self) {
  boost::asio::defer(executor_, [this, self = std::move(self)]() mutable { run_turn(std::move(self)); });
}

void ContextPoller::run_turn(std::shared_ptr<ContextPoller> self) {
  if (generation_.is_inherited()) return;
  if (!try_lock()) {
    defer_turn(std::move(self));
    return;
  }
  if (!poller_ || handle_.state() == RunState::stopped) {
    unlock();
    return;
  }
  // The load spares most turns the cost of an atomic exchange.
  const bool skips_spin = skips_next_spin_.load() && skips_next_spin_.exchange(false);
  if (was_idle_ && !skips_spin) {
    // Turns must not keep run() from returning. If this turn is the context's only work, the count of work reaches
    // zero here, which stops the context.
    executor_.on_work_finished();
    executor_.on_work_started();
  }

  is_asleep_ = false;
  is_in_turn_ = true;
  std::size_t work = 0;
  for (int left = skips_spin ? 1 : kMaxPollsPerTurn; left > 0 && work == 0; --left) work = poller_->poll_once();
  was_idle_ = work == 0;
  if (!was_idle_ || skips_spin) idle_since_.reset();
  const bool may_sleep = was_idle_ && !skips_spin && has_spun_enough() && poller_->prepare_to_sleep();
  is_in_turn_ = false;

  OperationPtr ended = std::move(ended_);
  const bool yields = options_.yield && was_idle_;
  if (may_sleep) {
    sleep(self);
    unlock();
  } else if (ended) {
    unlock();
    // The operation's handler may block this thread, so post the next turn where another thread can run it.
    boost::asio::post(executor_, [this, self = std::move(self)]() mutable { run_turn(std::move(self)); });
  } else {
    unlock();
    defer_turn(std::move(self));
  }

  if (ended) {
    ended.release()->complete();
  } else if (yields) {
    std::this_thread::yield();
  }
}

bool ContextPoller::has_spun_enough() {
  if (options_.poller.use_polling) return false;
  const Clock::time_point now = Clock::now();
  if (!idle_since_) idle_since_ = now;
  return now - *idle_since_ >= options_.spin_for;
}

// Schedules the next turn for when the poller's descriptor is readable. The wait must not keep run() from returning, so
// it is subtracted from the context's count of work for as long as it lasts.
void ContextPoller::sleep(std::shared_ptr<ContextPoller> self) {
  is_asleep_ = true;
  was_idle_ = false;
  descriptor_->async_wait(boost::asio::posix::descriptor_base::wait_read,
                          [this, self = std::move(self)](const boost::system::error_code&) mutable {
                            executor_.on_work_started();
                            run_turn(std::move(self));
                          });
  executor_.on_work_finished();
}

// After the poller has been used outside a turn, it must poll and prepare to sleep again. This makes a turn run soon.
void ContextPoller::wake() {
  skip_next_spin();
  if (!is_asleep_) return;
  is_asleep_ = false;
  boost::system::error_code ignored;
  descriptor_->cancel(ignored);
}

}  // namespace cqpoll::detail
