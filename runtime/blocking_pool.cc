#include "runtime/blocking_pool.h"

#include <pthread.h>

#include <chrono>
#include <optional>
#include <thread>
#include <utility>

#include "runtime/out_of_memory.h"
#include "runtime/poller_core.h"
#include "runtime/process.h"

namespace cqpoll::detail {

void BlockingThreads::run(Jobs jobs) noexcept {
  std::unique_lock lock(mutex_);
  is_stopping_ = false;
  jobs_.splice(jobs_.end(), jobs);
  if (jobs_.size() > threads_ - busy_threads_ && threads_ < kMaxThreads && start_thread()) ++threads_;
  has_work_.notify_one();
  // The system has no thread to spare, and a late timer is better than a job that never runs.
  while (threads_ == 0 && !jobs_.empty()) run_first_job(lock);
}

bool BlockingThreads::start_thread() noexcept try {
  std::thread([self = shared_from_this()] { self->run_thread(); }).detach();
  return true;
} catch (const std::exception&) {
  return false;
}

void BlockingThreads::run_thread() noexcept {
  constexpr std::chrono::seconds kLongestIdle{2};
  ::pthread_setname_np(::pthread_self(), "cqpoll/blocking");
  PollerCore::is_blocking_thread = true;
  std::unique_lock lock(mutex_);
  for (;;) {
    has_work_.wait_for(lock, kLongestIdle, [this] { return !jobs_.empty() || is_stopping_; });
    if (jobs_.empty()) break;
    run_first_job(lock);
  }
  --threads_;
  if (threads_ == 0) has_no_thread_.notify_all();
}

// The job is destroyed without the lock and under the guard, because its destruction may be the slow device call.
void BlockingThreads::run_first_job(std::unique_lock<std::mutex>& lock) noexcept {
  Jobs job;
  job.splice(job.end(), jobs_, jobs_.begin());
  ++busy_threads_;
  lock.unlock();
  std::optional<LibraryCallGuard> guard;
  if (purpose_ == Purpose::device_calls) guard.emplace();
  if (!guard || *guard) {
    unless_out_of_memory(std::ref(job.front()));
    job.clear();
  }
  guard.reset();
  lock.lock();
  --busy_threads_;
  if (!job.empty()) leak(std::make_shared<Jobs>(std::move(job)));  // exit() has shut the providers down
}

void BlockingThreads::stop() noexcept {
  std::unique_lock lock(mutex_);
  is_stopping_ = true;
  has_work_.notify_all();
  if (purpose_ == Purpose::device_calls) has_no_thread_.wait(lock, [this] { return threads_ == 0; });
}

BlockingPool::BlockingPool(const Runtime& runtime, BlockingThreads::Purpose purpose)
    : background_(runtime.background()),
      threads_(purpose == BlockingThreads::Purpose::device_calls ? runtime.device_threads_ : runtime.lookup_threads_) {}

// The list's node is allocated here, so that nothing can fail once the job has been accepted.
std::error_code BlockingPool::post(std::function<void()> job) const {
  BlockingThreads::Jobs jobs;
  jobs.push_back(std::move(job));
  return background_.post([threads = threads_, jobs = std::move(jobs)]() mutable { threads->run(std::move(jobs)); });
}

void BlockingPool::destroy(std::shared_ptr<void> object) const noexcept {
  if (object) try_post(*this, [object = std::move(object)] {});
}

}  // namespace cqpoll::detail
