#include "runtime/poller_threads.h"

#include <algorithm>
#include <csignal>
#include <utility>

#include "runtime/log.h"
#include "runtime/poller_loop.h"

namespace cqpoll::detail {
namespace {

// Blocks signals on this thread. Threads that are started meanwhile inherit the mask, so the host's signal handlers
// never interrupt a poller. Faults and profiling signals stay unblocked, because they belong to the thread that causes
// them.
class HostSignalsBlocked {
 public:
  HostSignalsBlocked() {
    sigset_t signals;
    ::sigfillset(&signals);
    for (const int synchronous : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGTRAP, SIGSYS, SIGPROF}) {
      ::sigdelset(&signals, synchronous);
    }
    ::pthread_sigmask(SIG_BLOCK, &signals, &previous_mask_);
  }
  ~HostSignalsBlocked() { ::pthread_sigmask(SIG_SETMASK, &previous_mask_, nullptr); }

 private:
  sigset_t previous_mask_{};
};

// The join has a timeout, because a thread that has left its loop may still be stuck in the destructor of one of the
// host's thread_locals. Such a thread is detached.
bool join_within(pthread_t thread, std::chrono::milliseconds timeout) {
  const auto due = std::chrono::nanoseconds((std::chrono::system_clock::now() + timeout).time_since_epoch()).count();
  const timespec deadline{due / 1'000'000'000, due % 1'000'000'000};
  if (::pthread_timedjoin_np(thread, nullptr, &deadline) == 0) return true;
  ::pthread_detach(thread);
  return false;
}

void name_this_thread(const std::string& tag, std::size_t index) {
  constexpr std::size_t kLongestName = 15;
  const std::string name = "cqpoll/" + tag.substr(0, 4) + std::to_string(index);
  ::pthread_setname_np(::pthread_self(), name.substr(0, kLongestName).c_str());
}

}  // namespace

PollerThreads::PollerThreads(const PollerGroupOptions& options, bool stops_last)
    : options_(options), stops_last_(stops_last), allowed_cpus_(allowed_cpus()) {
  if (options.pollers < 1 || options.pollers > PollerGroupOptions::kMaxPollers) {
    throw Error(Errc::invalid_option, "a group needs from 1 to 1024 pollers, not " + std::to_string(options.pollers));
  }
  if (options.spin_for.count() < 0) throw Error(Errc::invalid_option, "spin_for cannot be negative");
  for (CpuAssignment& assignment : assign_cpus(options)) {
    slots_.push_back({std::make_shared<PollerCore>(options.poller), std::move(assignment), {}, false});
  }
}

// A thread may still be unjoined here: it may be the last owner of this object, or join() may have timed out on it.
PollerThreads::~PollerThreads() {
  for (Slot& slot : slots_) {
    if (slot.thread) ::pthread_detach(*slot.thread);
  }
}

std::shared_ptr<PollerThreads> PollerThreads::start(const PollerGroupOptions& options, bool stops_last) {
  auto self = std::make_shared<PollerThreads>(options, stops_last);
  const HostSignalsBlocked blocked;
  std::unique_lock lock(self->mutex_);
  add_exit_fork_listener(self);
  Error failure;
  for (std::size_t index = 0; index < self->slots_.size() && !failure; ++index) {
    if (const int error = launch(self, index)) failure = system_failure("cannot start a poller thread", error);
  }
  const std::size_t launched = self->running_;
  self->changed_.wait(lock, [&] { return self->started_ == launched; });
  if (self->pin_error_ != 0) failure = system_failure("cannot pin a poller to its CPU", self->pin_error_);
  lock.unlock();
  if (!failure) return self;
  self->request_stop();
  self->join();
  throw Error(failure);
}

// The caller must hold the mutex. Returns 0 or an errno.
int PollerThreads::launch(const std::shared_ptr<PollerThreads>& self, std::size_t index) {
  using Job = std::pair<std::shared_ptr<PollerThreads>, std::size_t>;
  const auto body = [](void* argument) -> void* {
    const std::unique_ptr<Job> job(static_cast<Job*>(argument));
    job->first->run_thread(job->second);
    return nullptr;
  };
  auto job = std::make_unique<Job>(self, index);
  pthread_t thread{};
  if (const int error = ::pthread_create(&thread, nullptr, body, job.get())) return error;
  static_cast<void>(job.release());
  self->slots_[index].thread = thread;
  self->slots_[index].is_running = true;
  ++self->running_;
  return 0;
}

void PollerThreads::run_thread(std::size_t index) noexcept {
  Slot& slot = slots_[index];
  name_this_thread(options_.tag, index);
  // An unpinned poller gets all the allowed CPUs. It would otherwise inherit the single CPU of a pinned thread that
  // started it.
  const int pin_error = pin_this_thread(options_.pin ? std::vector{slot.assignment.cpu} : allowed_cpus_);
  PollerCore::current = slot.poller.get();
  slot.poller->begin_turn();
  if (options_.hooks.on_start) options_.hooks.on_start(index);
  {
    const std::lock_guard lock(mutex_);
    if (options_.pin && pin_error != 0) pin_error_ = pin_error;
    ++started_;
    changed_.notify_all();
  }

  if (options_.yield || slot.assignment.shared) slot.poller->yield_when_idle();
  run_poller_loop(*slot.poller, options_, index);

  if (options_.hooks.on_stop && !slot.poller->is_abandoned()) options_.hooks.on_stop(index);
  slot.assignment.claim = {};
  const std::lock_guard lock(mutex_);
  note_finished(slot);
}

void PollerThreads::note_finished(Slot& slot) {
  if (slot.is_running) {
    slot.is_running = false;
    --running_;
  }
  changed_.notify_all();
}

void PollerThreads::request_stop() noexcept {
  for (const Slot& slot : slots_) slot.poller->request_stop();
}

void PollerThreads::note_wait_start() {
  if (wait_start_ == decltype(wait_start_){}) wait_start_ = std::chrono::steady_clock::now();
}

std::chrono::steady_clock::time_point PollerThreads::join_deadline() const {
  std::chrono::steady_clock::time_point latest;
  for (const Slot& slot : slots_) latest = std::max(latest, slot.poller->stuck_deadline(wait_start_));
  return latest;
}

bool PollerThreads::join() noexcept {
  std::unique_lock lock(mutex_);
  note_wait_start();
  while (!changed_.wait_until(lock, join_deadline(), [this] { return running_ == 0; })) {
    if (std::chrono::steady_clock::now() < join_deadline()) continue;
    if (!timed_out_) {
      timed_out_ = true;
      log_warning("a poller has not stopped within " + std::to_string(options_.poller.stuck_timeout.count()) +
                  " ms, so one of its callbacks is blocking; going on without it");
    }
    return false;
  }
  std::vector<pthread_t> threads;
  for (Slot& slot : slots_) {
    if (slot.thread) threads.push_back(*slot.thread);
    slot.thread.reset();
  }
  ++joining_;
  lock.unlock();  // the threads' thread_local destructors may call this object
  bool joined = true;
  for (const pthread_t thread : threads) {
    // After one timeout, the remaining threads are not waited for.
    const auto timeout = joined ? options_.poller.stuck_timeout : std::chrono::milliseconds();
    if (!join_within(thread, timeout)) joined = false;
  }
  lock.lock();
  --joining_;
  changed_.notify_all();
  return changed_.wait_for(lock, options_.poller.stuck_timeout, [this] { return joining_ == 0; }) && joined;
}

void PollerThreads::begin_exit() noexcept {
  if (!stops_last_) request_stop();
  const std::lock_guard lock(mutex_);
  if (!stops_last_) note_wait_start();
  for (Slot& slot : slots_) {
    if (slot.poller.get() != PollerCore::current) continue;
    // This thread called exit() from a callback, and never returns to its poller.
    slot.poller->abandon();
    if (slot.thread) ::pthread_detach(*slot.thread);
    slot.thread.reset();
    note_finished(slot);
  }
}

void PollerThreads::finish_exit() noexcept {
  request_stop();
  for (const Slot& slot : slots_) {
    if (slot.poller.get() == PollerCore::current) slot.poller->linger_after_abandon();
  }
  if (join()) return;
  for (const Slot& slot : slots_) {
    if (slot.poller->state() != RunState::stopped) slot.poller->abandon();
  }
}

void PollerThreads::on_fork() noexcept {
  for (const Slot& slot : slots_) slot.poller->on_fork();
}

RunState PollerThreads::state() const noexcept {
  if (generation_.is_inherited()) return RunState::stopped;
  const auto poller_is_running = [](const Slot& slot) { return slot.poller->state() == RunState::running; };
  if (std::all_of(slots_.begin(), slots_.end(), poller_is_running)) return RunState::running;
  const std::lock_guard lock(mutex_);
  return running_ == 0 ? RunState::stopped : RunState::stopping;
}

std::vector<PollerHandle> PollerThreads::pollers() const {
  std::vector<PollerHandle> handles;
  handles.reserve(slots_.size());
  for (const Slot& slot : slots_) handles.push_back(slot.poller->handle());
  return handles;
}

std::vector<int> PollerThreads::cpus() const {
  std::vector<int> cpus;
  for (const Slot& slot : slots_) {
    if (options_.pin) cpus.push_back(slot.assignment.cpu);
  }
  return cpus;
}

}  // namespace cqpoll::detail
