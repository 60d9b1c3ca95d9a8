#include "runtime/process.h"

#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <set>
#include <thread>
#include <vector>

#include "runtime/out_of_memory.h"
#include "runtime/system.h"

namespace cqpoll::detail {
namespace {

using namespace std::chrono_literals;

// The longest that the exit handler waits for any one thing.
constexpr std::chrono::seconds kExitTimeout = 5s;
constexpr int kMaxConcurrentExits = 64;
constexpr std::uint32_t kGuardsClosed = 1U << 31;

constinit std::atomic<std::uint32_t> forks{0};
// Until a poller or a device is in use, the exit handler does not interfere with concurrent calls of exit().
constinit std::atomic<bool> is_in_use{false};
constinit std::atomic<bool> exiting{false};
// The status of the first exit(). It is negative until that call has stopped the pollers.
constinit std::atomic<int> first_status{-1};
// The number of LibraryCallGuards that are held, and kGuardsClosed once no more may be taken.
constinit std::atomic<std::uint32_t> guards{0};
constinit thread_local std::uint32_t guards_of_this_thread = 0;
constinit thread_local bool is_first_to_exit = false;

struct Process {
  std::timed_mutex mutex;  // the process lock, which guards the other members
  std::vector<std::weak_ptr<ExitForkListener>> listeners;
  // The devices for which an exit handler has been registered. Null stands for the handler that pollers register.
  std::set<const void*> devices_with_handler;
  std::vector<std::shared_ptr<const void>> leaked;
  void (*close_descriptors)() noexcept = nullptr;
};

Process& process();

// The memory that on_fork_in_child() needs is reserved here, because not every allocator works in the child of a
// process with threads.
void before_fork() {
  Process& state = process();
  state.mutex.lock();
  std::erase_if(state.listeners, [](const auto& weak) { return weak.expired(); });
  state.leaked.reserve(state.leaked.size() + state.listeners.size());
  glog_mutex().lock();
}

void on_fork_in_parent() {
  glog_mutex().unlock();
  process().mutex.unlock();
}

void on_fork_in_child() {
  Process& state = process();
  glog_mutex().unlock();
  forks.fetch_add(1);
  guards.fetch_and(kGuardsClosed);
  guards_of_this_thread = 0;
  is_first_to_exit = exiting.load();
  if (state.close_descriptors != nullptr) state.close_descriptors();
  for (const auto& weak : state.listeners) {
    if (std::shared_ptr<ExitForkListener> listener = weak.lock()) {
      listener->on_fork();
      state.leaked.push_back(std::move(listener));
    }
  }
  state.listeners.clear();
  state.mutex.unlock();
}

int fork_handler_error = 0;

Process& process() {
  static Process* const instance = [] {
    fork_handler_error = ::pthread_atfork(before_fork, on_fork_in_parent, on_fork_in_child);
    return new Process;
  }();
  return *instance;
}

std::vector<std::shared_ptr<ExitForkListener>> live_listeners() {
  std::vector<std::shared_ptr<ExitForkListener>> live;
  // The wait is bounded, because exit() in a signal handler may have interrupted the thread that holds the lock.
  const std::unique_lock lock(process().mutex, std::chrono::system_clock::now() + kExitTimeout);
  if (!lock) return live;
  for (const auto& weak : process().listeners) {
    if (auto listener = weak.lock()) live.push_back(std::move(listener));
  }
  return live;
}

// Refuses new LibraryCallGuards, and waits for the guards that other threads hold.
void close_guards() {
  guards.fetch_or(kGuardsClosed);
  const auto deadline = std::chrono::steady_clock::now() + kExitTimeout;
  while (guards.load() != (kGuardsClosed | guards_of_this_thread)) {
    if (std::chrono::steady_clock::now() > deadline) {
      ::dprintf(STDERR_FILENO, "cqpoll: a device call has not returned; exiting without it\n");
      return;
    }
    std::this_thread::sleep_for(100us);
  }
}

// Blocks a thread that called exit() while another thread was already exiting. The first exit() may be waiting for this
// thread, to join it or to take a lock that it holds. So if the process is still there after a timeout, this thread
// ends the process, with the status of the first exit().
[[noreturn]] void wait_for_first_exit() {
  guards.fetch_sub(std::exchange(guards_of_this_thread, 0));
  while (first_status.load() < 0) std::this_thread::sleep_for(10ms);
  std::this_thread::sleep_for(kExitTimeout);
  for (std::FILE* stream : {stdout, stderr}) {
    if (::ftrylockfile(stream) == 0) std::fflush(stream);
  }
  ::_exit(first_status.load());
}

// Stopping the pollers fails every connection, and some programs answer a failure with exit(1). That must not change
// the exit status. So the first exit() registers extra exit handlers, and each concurrent exit() blocks in one of them.
void handle_exit() {
  if (is_first_to_exit) return;
  is_first_to_exit = !exiting.exchange(true);
  const std::vector<std::shared_ptr<ExitForkListener>> listeners = live_listeners();
  const auto extra_handler = [](int status, void* /*unused*/) {
    if (is_first_to_exit) {
      first_status.store(status & 0xff);
    } else {
      handle_exit();
    }
  };
  // A later exit() replaces the one handler that it has used up.
  const int extra_handlers = is_first_to_exit ? kMaxConcurrentExits : 1;
  for (int i = 0; i < extra_handlers && is_in_use.load(); ++i) ::on_exit(extra_handler, nullptr);
  for (const auto& listener : listeners) listener->begin_exit();
  if (!is_first_to_exit && is_in_use.load()) wait_for_first_exit();
  for (const bool is_last : {false, true}) {
    for (const auto& listener : listeners) {
      if (listener->stops_last() == is_last) listener->finish_exit();
    }
  }
  close_guards();
}

// exit() destroys the calling thread's thread_locals before any static, and before it runs any handler. So when main
// ends, this thread_local stops the pollers before anything that their callbacks use is destroyed, whenever that object
// was made.
void watch_main_thread() {
  struct Watch {
    ~Watch() { handle_exit(); }
  };
  if (::gettid() != ::getpid()) return;
  static thread_local const Watch watch;
}

// Runs before the host's statics are made. So this exit handler runs after their destructors, and still blocks a second
// exit() that comes that late.
[[gnu::constructor(101)]] void at_load() {
  process();
  prepare_for_out_of_memory();
  watch_main_thread();
  std::atexit(handle_exit);
}

}  // namespace

void add_exit_fork_listener(const std::shared_ptr<ExitForkListener>& listener) {
  register_exit_handler_for(nullptr);
  const auto lock = lock_process();
  if (is_exiting()) throw Error(Errc::stopped, "cannot start a poller: the process is exiting");
  std::erase_if(process().listeners, [](const auto& weak) { return weak.expired(); });
  process().listeners.emplace_back(listener);
}

void register_exit_handler_for(const void* device) {
  // watch_main_thread() and stay_loaded() must not run under the process lock. They take the dynamic loader's lock,
  // which a plug-in's constructor may hold while it waits for the process lock.
  watch_main_thread();
  if (const auto lock = lock_process(); process().devices_with_handler.contains(device)) return;
  stay_loaded(handle_exit);
  is_in_use.store(true);

  if (fork_handler_error != 0) throw system_failure("cannot register the fork handler", fork_handler_error);
  // Concurrent calls of exit() share one list of handlers, and each call takes the next. With a single handler, a
  // second call could reach the provider's hook before the first call had registered its extra handlers.
  for (int i = 0; i < kMaxConcurrentExits; ++i) {
    if (std::atexit(handle_exit) != 0) {
      throw system_failure("cannot register the exit handler that stops the pollers", ENOMEM);
    }
  }
  const auto lock = lock_process();
  process().devices_with_handler.insert(device);
}

LibraryCallGuard::LibraryCallGuard(ForkGeneration generation) noexcept : generation_(generation) {
  std::uint32_t seen = guards.load();
  while (!held_ && !generation.is_inherited() && (seen & kGuardsClosed) == 0) {
    held_ = guards.compare_exchange_weak(seen, seen + 1);
  }
  if (held_) ++guards_of_this_thread;
}

LibraryCallGuard::~LibraryCallGuard() {
  if (!held_ || generation_.is_inherited()) return;
  --guards_of_this_thread;
  guards.fetch_sub(1);
}

void leak(std::shared_ptr<const void> object) noexcept {
  const auto lock = lock_process();
  process().leaked.push_back(std::move(object));
}

std::unique_lock<std::timed_mutex> lock_process() { return std::unique_lock(process().mutex); }

std::mutex& glog_mutex() {
  static constinit std::mutex mutex;
  return mutex;
}

void set_descriptor_closer(void (*close_descriptors)() noexcept) { process().close_descriptors = close_descriptors; }

// If `code` is in the main program, dlopen() finds nothing to open, and nothing needs to be done.
void stay_loaded(void (*code)()) {
  Dl_info library{};
  if (::dladdr(reinterpret_cast<void*>(code), &library) == 0) return;
  if (::dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE) == nullptr) ::dlerror();
}

}  // namespace cqpoll::detail

namespace cqpoll {

ForkGeneration::ForkGeneration() noexcept : forks_(detail::forks.load()) {}

bool ForkGeneration::is_inherited() const noexcept { return forks_ != detail::forks.load(); }

bool is_exiting() noexcept { return detail::exiting.load(); }

}  // namespace cqpoll
