#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>

#include "cqpoll/process.h"

// What has to happen when the process exits or forks. The state behind these functions is never destroyed, and any
// thread may call them.
namespace cqpoll::detail {

// An object that runs callbacks. It must have stopped before statics are destroyed and providers shut down.
class ExitForkListener {
 public:
  // Called on each thread that calls exit(). Must not wait.
  virtual void begin_exit() noexcept = 0;
  // Called after begin_exit() has been called on every listener. May wait, for a bounded time.
  virtual void finish_exit() noexcept = 0;
  // A listener that the others need while they stop gets its finish_exit() after theirs.
  virtual bool stops_last() const noexcept { return false; }
  // Called in a new child, which has no other thread. Must not take a lock.
  virtual void on_fork() noexcept = 0;

 protected:
  ~ExitForkListener() = default;
};

// Keeps only a weak reference. Throws Error if the process is exiting, or if the handlers cannot be registered.
void add_exit_fork_listener(const std::shared_ptr<ExitForkListener>& listener);

// Call this after a provider has opened `device`, which is when providers register their own exit hooks. Exit handlers
// run newest first, so cqpoll's handler then runs before the provider's. Throws Error.
void register_exit_handler_for(const void* device);

// A provider or glog may be called only while a guard that converts to true exists. The exit handler waits for such
// guards to be destroyed. A guard is false if it is made after that, or if `generation` was inherited through a fork.
class LibraryCallGuard {
 public:
  explicit LibraryCallGuard(ForkGeneration generation = {}) noexcept;
  LibraryCallGuard(const LibraryCallGuard&) = delete;
  ~LibraryCallGuard();
  explicit operator bool() const noexcept { return held_; }

 private:
  ForkGeneration generation_;
  bool held_ = false;
};

// Keeps `object` for ever. It stays reachable, because a leak checker's report would change the exit status.
void leak(std::shared_ptr<const void> object) noexcept;

// Like make_shared, for an object whose destructor calls a provider. The object is destroyed under a LibraryCallGuard,
// and is leaked if no guard can be had.
template <class T, class... Arguments>
std::shared_ptr<T> make_guarded(Arguments&&... arguments) {
  const auto destroy = [generation = ForkGeneration()](T* object) {
    if (const LibraryCallGuard guard(generation); guard) {
      std::default_delete<T>()(object);
    } else {
      leak({std::shared_ptr<void>(), object});
    }
  };
  return {new T(std::forward<Arguments>(arguments)...), destroy};
}

// Takes the process lock, which is for short work on process-wide state. fork() waits for the lock, so a child never
// inherits it locked.
std::unique_lock<std::timed_mutex> lock_process();

// The mutex behind log_mutex(). fork() takes it after the process lock.
std::mutex& glog_mutex();

// Sets the function that closes descriptors in a forked child, before any listener's on_fork(). The caller must hold
// the process lock, and so does the fork handler when it calls `close_descriptors`.
void set_descriptor_closer(void (*close_descriptors)() noexcept);

// Keeps dlclose() from unmapping the library that holds `code`, because threads and handlers may outlive the library's
// users.
void stay_loaded(void (*code)());

}  // namespace cqpoll::detail
