#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>

// What has to happen when the process exits or forks. Its state is never destroyed, and all of it is safe on any
// thread.
namespace cqpoll::detail {

// Remembers in which process something was made.
class ForkGeneration {
 public:
  ForkGeneration() noexcept;
  // In a forked child, where the object is only a copy of the parent's.
  bool is_inherited() const noexcept;

 private:
  std::uint32_t forks_;
};

// Something that runs callbacks, and so must be at rest before statics are destroyed and providers shut down.
class ExitForkListener {
 public:
  // On each thread that calls exit(). Must not wait.
  virtual void begin_exit() noexcept = 0;
  // Once all have begun. Waits for a bounded time.
  virtual void finish_exit() noexcept = 0;
  // In a new child, which has no other thread. May take no lock.
  virtual void on_fork() noexcept = 0;

 protected:
  ~ExitForkListener() = default;
};

// Throws Error if the process is exiting, or the handlers cannot be registered.
void add_exit_fork_listener(const std::shared_ptr<ExitForkListener>& resident);

// Call it once a provider has opened `device`, which is when providers register their own exit hooks: handlers run
// newest first. Throws Error.
void register_exit_handler_for(const void* device);

// From the first moment of exit().
bool is_exiting() noexcept;

// Leave to call a provider or glog. The exit handler waits for those that are held, and none is given after it, nor for
// an inherited object.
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

// Leaks on purpose, and in a way that leak checkers take for it, as their report would change the exit status.
void leak(std::shared_ptr<const void> object) noexcept;

// make_shared for an object whose destructor calls a provider. It is destroyed only under a guard.
template <class T, class... Arguments>
std::shared_ptr<T> make_guarded(Arguments&&... arguments) {
  const auto destroy = [generation = ForkGeneration()](T* object) {
    if (const LibraryCallGuard guard(generation); guard) return std::default_delete<T>()(object);
    leak({std::shared_ptr<void>(), object});
  };
  return {new T(std::forward<Arguments>(arguments)...), destroy};
}

// For short work on process-wide state. A fork waits for it, so a child never inherits it locked.
std::unique_lock<std::timed_mutex> lock_process();

// Keeps dlclose() from unmapping the library that holds `code`, as threads and handlers may outlive its users.
void stay_loaded(void (*code)());

}  // namespace cqpoll::detail
