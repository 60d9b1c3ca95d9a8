#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace tutorial {

// An ordinary thread pool, with nothing specific to cqpoll. The destructor runs the queued jobs and joins the threads.
class WorkerPool {
 public:
  explicit WorkerPool(std::size_t threads) {
    threads_.reserve(threads);
    while (threads_.size() < threads) {
      threads_.emplace_back([this](const std::stop_token& stop) {
        while (const Job job = next_job(stop)) job();
      });
    }
  }

  using Job = std::function<void()>;

  // Never waits for a worker, so a poller may call it.
  void submit(Job job) {
    const std::lock_guard lock(mutex_);
    jobs_.push_back(std::move(job));
    job_added_.notify_one();
  }

 private:
  // Returns an empty job once a stop is requested and the queue is empty.
  Job next_job(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    if (!job_added_.wait(lock, stop, [this] { return !jobs_.empty(); })) return {};
    Job job = std::move(jobs_.front());
    jobs_.pop_front();
    return job;
  }

  std::mutex mutex_;
  std::condition_variable_any job_added_;
  std::deque<Job> jobs_;
  std::vector<std::jthread> threads_;  // last, so that the threads are joined before the queue is destroyed
};

}  // namespace tutorial
