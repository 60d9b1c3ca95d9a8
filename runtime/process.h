#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>

// What has to happen when the process exits or forks. Its state is never destroyed, and all of it is safe on any
// thread.
namespace cqpoll::detail {

// Remembers in which process something was made.
class Birth {
 public:
  Birth() noexcept;
  // In a forked child, where the object is only a copy of the parent's.
  bool is_inherited() const noexcept;

 private:
  std::uint32_t forks_;
};

// Something that runs callbacks, and so must be at rest before statics are destroyed and providers shut down.
class Resident {
 public:
  // On each thread that calls exit(). Must not wait.
  virtual void begin_exit() noexcept = 0;
  // Once all have begun. Waits for a bounded time.
  virtual void finish_exit() noexcept = 0;
  // In a new child, which has no other thread. May take no lock.
  virtual void on_fork() noexcept = 0;

 protected:
  ~Resident() = default;
};

// Throws Error if the process is exiting, or the handlers cannot be registered.
void add_resident(const std::shared_ptr<Resident>& resident);

// Call it once a provider has opened `device`, which is when providers register their own exit hooks: handlers run
// newest first. Throws Error.
void precede_exit_hooks_of(const void* device);

// From the first moment of exit().
bool is_exiting() noexcept;

// Leave to call a provider or glog. The exit handler waits for those that are held, and none is given after it, nor for
// an inherited object.
class Permit {
 public:
  explicit Permit(Birth birth = {}) noexcept;
  Permit(const Permit&) = delete;
  ~Permit();
  explicit operator bool() const noexcept { return held_; }

 private:
  Birth birth_;
  bool held_ = false;
};

// Leaks on purpose, and in a way that leak checkers take for it, as their report would change the exit status.
void keep_for_ever(std::shared_ptr<const void> object) noexcept;

// make_shared for an object whose destructor calls a provider. It is destroyed only under a permit.
template <class T, class... Arguments>
std::shared_ptr<T> make_guarded(Arguments&&... arguments) {
  const auto destroy = [birth = Birth()](T* object) {
    if (const Permit permit(birth); permit) return std::default_delete<T>()(object);
    keep_for_ever({std::shared_ptr<void>(), object});
  };
  return {new T(std::forward<Arguments>(arguments)...), destroy};
}

// For short work on process-wide state. A fork waits for it, so a child never inherits it locked.
std::unique_lock<std::timed_mutex> lock_process();

// Keeps dlclose() from unmapping the library that holds `code`, as threads and handlers may outlive its users.
void stay_loaded(void (*code)());

}  // namespace cqpoll::detail
