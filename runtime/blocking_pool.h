#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <system_error>

#include "cqpoll/runtime.h"

namespace cqpoll::detail {

// Threads for calls that may block, so that those calls hold up neither a poller nor each other. A thread starts when a
// job finds no idle thread, and ends when it has been idle for a while.
class BlockingThreads : public std::enable_shared_from_this<BlockingThreads> {
 public:
  static constexpr std::size_t kMaxThreads = 32;
  using Jobs = std::list<std::function<void()>>;

  // A stop and an exit wait for device calls. They do not wait for name look-ups, which cannot be interrupted.
  enum class Purpose : std::uint8_t { device_calls, name_lookups };

  explicit BlockingThreads(Purpose purpose) : purpose_(purpose) {}

  // Only the background poller may call these. So the threads inherit its signal mask and its CPUs.
  void run(Jobs jobs) noexcept;
  // Has the threads end once the queue is empty. run() may be called again afterwards.
  void stop() noexcept;

 private:
  bool start_thread() noexcept;
  void run_thread() noexcept;
  void run_first_job(std::unique_lock<std::mutex>& lock) noexcept;

  const Purpose purpose_;
  std::mutex mutex_;  // guards the remaining members
  std::condition_variable has_work_;
  std::condition_variable has_no_thread_;
  Jobs jobs_;
  std::size_t threads_ = 0;
  std::size_t busy_threads_ = 0;
  bool is_stopping_ = false;
};

// A handle to one of a runtime's two sets of BlockingThreads. Any thread may call it, even after the runtime has gone.
class BlockingPool {
 public:
  // An empty handle refuses every job.
  BlockingPool() = default;
  BlockingPool(const Runtime& runtime, BlockingThreads::Purpose purpose);

  // A job that is accepted runs once, and is destroyed on the thread that ran it. Jobs are refused while the background
  // poller is not running. They pass through that poller, so that the caller takes no lock and starts no thread.
  std::error_code post(std::function<void()> job) const;
  // Has a thread of the pool drop the reference. The caller drops it if the job is refused or memory has run out.
  void destroy(std::shared_ptr<void> object) const noexcept;

  const PollerHandle& background() const { return background_; }

 private:
  PollerHandle background_;
  std::shared_ptr<BlockingThreads> threads_;
};

}  // namespace cqpoll::detail
