#include "runtime/process.h"

#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <set>
#include <thread>
#include <vector>

#include "runtime/log.h"
#include "runtime/system.h"
#include "runtime/uninherited_fd.h"

namespace cqpoll::detail {
namespace {

using namespace std::chrono_literals;

constexpr std::chrono::seconds kPatience = 5s;
constexpr std::uint32_t kNoMorePermits = 1U << 31;

constinit std::atomic<std::uint32_t> forks{0};
constinit std::atomic<bool> is_in_use{false};  // until then, the host's exit is none of our business
constinit std::atomic<bool> exiting{false};
constinit std::atomic<int> first_status{-1};      // known once the first exit() has stopped the pollers
constinit std::atomic<std::uint32_t> permits{0};  // kNoMorePermits, and the count of those held
constinit thread_local std::uint32_t own_permits = 0;
constinit thread_local bool leads_exit = false;

struct Process {
  std::timed_mutex mutex;
  std::vector<std::weak_ptr<ExitForkListener>> residents;
  std::set<const void*> preceded;  // devices; null stands for the first registration
  std::vector<std::shared_ptr<const void>> kept;
};

Process& process();

// Room is made here, as not every allocator works in the child of a process with threads.
void before_fork() {
  Process& state = process();
  state.mutex.lock();
  std::erase_if(state.residents, [](const auto& known) { return known.expired(); });
  state.kept.reserve(state.kept.size() + state.residents.size());
  log_mutex().lock();
}

void on_fork_in_parent() {
  log_mutex().unlock();
  process().mutex.unlock();
}

void on_fork_in_child() {
  Process& state = process();
  log_mutex().unlock();
  forks.fetch_add(1);
  permits.fetch_and(kNoMorePermits);
  own_permits = 0;
  leads_exit = exiting.load();
  UninheritedFd::close_all();
  for (const auto& known : state.residents) {
    if (std::shared_ptr<ExitForkListener> resident = known.lock()) {
      resident->on_fork();
      state.kept.push_back(std::move(resident));
    }
  }
  state.residents.clear();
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

std::vector<std::shared_ptr<ExitForkListener>> living_residents() {
  std::vector<std::shared_ptr<ExitForkListener>> living;
  // With a limit, as exit() in a signal handler may have interrupted the lock's holder.
  const std::unique_lock lock(process().mutex, std::chrono::system_clock::now() + kPatience);
  if (!lock) return living;
  for (const auto& known : process().residents) {
    if (auto resident = known.lock()) living.push_back(std::move(resident));
  }
  return living;
}

void withdraw_permits() {
  permits.fetch_or(kNoMorePermits);
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (permits.load() != (kNoMorePermits | own_permits)) {
    if (std::chrono::steady_clock::now() > deadline)
      return log_warning("a device call has not returned; exiting without it");
    std::this_thread::sleep_for(100us);
  }
}

// The first exit() may be waiting for this thread, to join it or to take a lock that it holds. So in the end this one
// finishes the job, with the first one's status.
[[noreturn]] void stand_aside() {
  permits.fetch_sub(std::exchange(own_permits, 0));
  while (first_status.load() < 0) std::this_thread::sleep_for(10ms);
  std::this_thread::sleep_for(kPatience);
  for (std::FILE* stream : {stdout, stderr}) {
    if (::ftrylockfile(stream) == 0) std::fflush(stream);
  }
  ::_exit(first_status.load());
}

// The stop fails every connection, and some programs answer a failure with exit(1). The first exit() is to win, so it
// lays more of these handlers in the way of later ones.
void handle_exit() {
  constexpr int kRivalsAtOnce = 64;
  if (leads_exit) return;
  leads_exit = !exiting.exchange(true);
  const std::vector<std::shared_ptr<ExitForkListener>> residents = living_residents();
  const auto barrier = [](int status, void* /*unused*/) {
    leads_exit ? first_status.store(status & 0xff) : handle_exit();
  };
  for (int laid = 0; is_in_use.load() && laid < (leads_exit ? kRivalsAtOnce : 1); ++laid) ::on_exit(barrier, nullptr);
  for (const auto& resident : residents) resident->begin_exit();
  if (!leads_exit && is_in_use.load()) stand_aside();
  for (const auto& resident : residents) resident->finish_exit();
  withdraw_permits();
}

// exit() destroys its own thread's thread_locals before any static or handler. So when main ends, the pollers stop
// before anything that their callbacks use is gone, whenever that was made.
void watch_main_thread() {
  struct Watch {
    ~Watch() { handle_exit(); }
  };
  if (::gettid() != ::getpid()) return;
  static thread_local const Watch watch;
}

// Before the host's statics, so that this handler runs after them, and still stops a late second exit().
[[gnu::constructor(101)]] void at_load() {
  process();
  watch_main_thread();
  std::atexit(handle_exit);
}

}  // namespace

ForkGeneration::ForkGeneration() noexcept : forks_(forks.load()) {}

bool ForkGeneration::is_inherited() const noexcept { return forks_ != forks.load(); }

void add_exit_fork_listener(const std::shared_ptr<ExitForkListener>& resident) {
  register_exit_handler_for(nullptr);
  const auto lock = lock_process();
  if (is_exiting()) throw Error(Errc::stopped, "cannot start a poller: the process is exiting");
  std::erase_if(process().residents, [](const auto& known) { return known.expired(); });
  process().residents.emplace_back(resident);
}

void register_exit_handler_for(const void* device) {
  // Neither of these under the lock: they take the loader's, whose holder may be a plug-in on its way here.
  watch_main_thread();
  if (const auto lock = lock_process(); process().preceded.contains(device)) return;
  stay_loaded(handle_exit);
  is_in_use.store(true);

  if (fork_handler_error != 0) throw system_failure("cannot register the fork handler", fork_handler_error);
  if (std::atexit(handle_exit) != 0)
    throw system_failure("cannot register the exit handler that stops the pollers", ENOMEM);
  const auto lock = lock_process();
  process().preceded.insert(device);
}

bool is_exiting() noexcept { return exiting.load(); }

LibraryCallGuard::LibraryCallGuard(ForkGeneration generation) noexcept : generation_(generation) {
  for (std::uint32_t seen = permits.load(); !held_ && !generation.is_inherited() && (seen & kNoMorePermits) == 0;) {
    held_ = permits.compare_exchange_weak(seen, seen + 1);
  }
  own_permits += held_ ? 1 : 0;
}

LibraryCallGuard::~LibraryCallGuard() {
  if (!held_ || generation_.is_inherited()) return;
  --own_permits;
  permits.fetch_sub(1);
}

void leak(std::shared_ptr<const void> object) noexcept {
  const auto lock = lock_process();
  process().kept.push_back(std::move(object));
}

std::unique_lock<std::timed_mutex> lock_process() { return std::unique_lock(process().mutex); }

// For the main program this finds nothing to open, and nothing is needed.
void stay_loaded(void (*code)()) {
  Dl_info library{};
  if (::dladdr(reinterpret_cast<void*>(code), &library) == 0) return;
  if (::dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE) == nullptr) ::dlerror();
}

}  // namespace cqpoll::detail
