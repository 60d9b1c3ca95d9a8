#include "runtime/poller_threads.h"

#include <algorithm>
#include <csignal>

#include "runtime/log.h"
#include "runtime/poller_loop.h"

namespace cqpoll::detail {
namespace {

// Threads started meanwhile inherit the mask, so the host's signal handlers never interrupt a poller. Faults and
// profiling signals belong to the thread that causes them.
class HostSignalsBlocked {
 public:
  HostSignalsBlocked() {
    sigset_t signals;
    ::sigfillset(&signals);
    for (const int own : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGTRAP, SIGSYS, SIGPROF})
      ::sigdelset(&signals, own);
    ::pthread_sigmask(SIG_BLOCK, &signals, &before_);
  }
  ~HostSignalsBlocked() { ::pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

// A thread that has done its work may still be stuck in the destructor of one of the host's thread_locals.
bool join_within(pthread_t thread, std::chrono::milliseconds patience) {
  const auto due = std::chrono::nanoseconds((std::chrono::system_clock::now() + patience).time_since_epoch()).count();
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

PollerThreads::PollerThreads(const PollerGroupOptions& options) : options_(options), allowed_cpus_(allowed_cpus()) {
  if (options.pollers < 1 || options.pollers > PollerGroupOptions::kMaxPollers) {
    throw Error(Errc::invalid_option, "a group needs from 1 to 1024 pollers, not " + std::to_string(options.pollers));
  }
  if (options.spin_for.count() < 0) throw Error(Errc::invalid_option, "spin_for cannot be negative");
  for (CpuAssignment& seat : assign_cpus(options)) {
    members_.push_back({std::make_shared<PollerCore>(options.poller), std::move(seat), {}, false});
  }
}

// The last owner may be one of the threads, or they may have been given up on.
PollerThreads::~PollerThreads() {
  for (Member& member : members_) {
    if (member.thread) ::pthread_detach(*member.thread);
  }
}

std::shared_ptr<PollerThreads> PollerThreads::start(const PollerGroupOptions& options) {
  auto crew = std::make_shared<PollerThreads>(options);
  const HostSignalsBlocked blocked;
  std::unique_lock lock(crew->mutex_);
  add_exit_fork_listener(crew);
  Error failure;
  for (std::size_t index = 0; index < crew->members_.size() && !failure; ++index) {
    if (const int error = launch(crew, index)) failure = system_failure("cannot start a poller thread", error);
  }
  const std::size_t launched = crew->working_;
  crew->changed_.wait(lock, [&] { return crew->started_ == launched; });
  if (crew->pin_error_ != 0) failure = system_failure("cannot pin a poller to its CPU", crew->pin_error_);
  lock.unlock();
  if (!failure) return crew;
  crew->request_stop();
  crew->join();
  throw Error(failure);
}

// With the mutex held. Returns 0 or an errno.
int PollerThreads::launch(const std::shared_ptr<PollerThreads>& crew, std::size_t index) {
  using Job = std::pair<std::shared_ptr<PollerThreads>, std::size_t>;
  const auto body = [](void* argument) -> void* {
    const std::unique_ptr<Job> job(static_cast<Job*>(argument));
    job->first->work(job->second);
    return nullptr;
  };
  auto job = std::make_unique<Job>(crew, index);
  pthread_t thread{};
  if (const int error = ::pthread_create(&thread, nullptr, body, job.get())) return error;
  static_cast<void>(job.release());
  crew->members_[index].thread = thread;
  crew->members_[index].working = true;
  ++crew->working_;
  return 0;
}

void PollerThreads::work(std::size_t index) noexcept {
  Member& member = members_[index];
  name_this_thread(options_.tag, index);
  // An unpinned poller is set free, as it would otherwise inherit the CPU of a pinned thread that started it.
  const int pin_error = pin_this_thread(options_.pin ? std::vector{member.seat.cpu} : allowed_cpus_);
  PollerCore::current = member.poller.get();
  member.poller->begin_turn();
  if (options_.hooks.on_start) options_.hooks.on_start(index);
  {
    const std::lock_guard lock(mutex_);
    if (options_.pin && pin_error != 0) pin_error_ = pin_error;
    ++started_;
    changed_.notify_all();
  }

  drive(*member.poller, options_, index, options_.yield || member.seat.shared);

  if (options_.hooks.on_stop && !member.poller->is_abandoned()) options_.hooks.on_stop(index);
  member.seat.lease = {};
  const std::lock_guard lock(mutex_);
  note_done(member);
}

void PollerThreads::note_done(Member& member) {
  if (std::exchange(member.working, false)) --working_;
  changed_.notify_all();
}

void PollerThreads::request_stop() noexcept {
  for (const Member& member : members_) member.poller->request_stop();
}

void PollerThreads::start_deadline() {
  if (give_up_at_ == decltype(give_up_at_){}) {
    give_up_at_ = std::chrono::steady_clock::now() + options_.poller.stuck_timeout;
  }
}

bool PollerThreads::join() noexcept {
  std::unique_lock lock(mutex_);
  start_deadline();
  if (!changed_.wait_until(lock, give_up_at_, [this] { return working_ == 0; })) {
    if (!std::exchange(gave_up_, true)) {
      log_warning("a poller has not stopped within " + std::to_string(options_.poller.stuck_timeout.count()) +
                  " ms, so one of its callbacks is blocking; going on without it");
    }
    return false;
  }
  std::vector<pthread_t> threads;
  for (Member& member : members_) {
    if (const auto thread = std::exchange(member.thread, {})) threads.push_back(*thread);
  }
  ++joining_;
  lock.unlock();  // the threads' thread_local destructors may call back in
  bool joined = true;
  for (const pthread_t thread : threads) {
    joined = join_within(thread, joined ? options_.poller.stuck_timeout : std::chrono::milliseconds()) && joined;
  }
  lock.lock();
  --joining_;
  changed_.notify_all();
  return changed_.wait_for(lock, options_.poller.stuck_timeout, [this] { return joining_ == 0; }) && joined;
}

void PollerThreads::begin_exit() noexcept {
  request_stop();
  const std::lock_guard lock(mutex_);
  start_deadline();
  for (Member& member : members_) {
    if (member.poller.get() != PollerCore::current) continue;
    // This thread called exit() from a callback, and never returns to its poller.
    member.poller->abandon();
    if (const auto thread = std::exchange(member.thread, {})) ::pthread_detach(*thread);
    note_done(member);
  }
}

void PollerThreads::finish_exit() noexcept {
  if (join()) return;
  for (const Member& member : members_) {
    if (member.poller->state() != RunState::stopped) member.poller->abandon();
  }
}

void PollerThreads::on_fork() noexcept {
  for (const Member& member : members_) member.poller->on_fork();
}

RunState PollerThreads::state() const noexcept {
  if (generation_.is_inherited()) return RunState::stopped;
  const auto is_running = [](const Member& member) { return member.poller->state() == RunState::running; };
  if (std::all_of(members_.begin(), members_.end(), is_running)) return RunState::running;
  const std::lock_guard lock(mutex_);
  return working_ == 0 ? RunState::stopped : RunState::stopping;
}

std::vector<PollerHandle> PollerThreads::pollers() const {
  std::vector<PollerHandle> handles;
  handles.reserve(members_.size());
  for (const Member& member : members_) handles.push_back(member.poller->handle());
  return handles;
}

std::vector<int> PollerThreads::cpus() const {
  std::vector<int> cpus;
  for (const Member& member : members_) {
    if (options_.pin) cpus.push_back(member.seat.cpu);
  }
  return cpus;
}

}  // namespace cqpoll::detail
