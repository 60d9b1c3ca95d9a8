#include "runtime/crew.h"

#include <pthread.h>

#include <algorithm>
#include <csignal>

#include "runtime/drive.h"
#include "runtime/log.h"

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

void name_this_thread(const std::string& tag, std::size_t index) {
  constexpr std::size_t kLongestName = 15;
  const std::string name = "cqpoll/" + tag.substr(0, 4) + std::to_string(index);
  ::pthread_setname_np(::pthread_self(), name.substr(0, kLongestName).c_str());
}

}  // namespace

Crew::Crew(const PollerGroupOptions& options) : options_(options), allowed_cpus_(allowed_cpus()) {
  if (options.pollers < 1 || options.pollers > PollerGroupOptions::kMaxPollers) {
    throw Error(Errc::invalid_option, "a group needs from 1 to 1024 pollers, not " + std::to_string(options.pollers));
  }
  if (options.spin_for.count() < 0) throw Error(Errc::invalid_option, "spin_for cannot be negative");
  for (Seat& seat : choose_seats(options)) {
    members_.push_back({std::make_shared<PollerCore>(options.poller), std::move(seat), {}});
  }
}

// The last owner may be one of the threads, or they may have been given up on.
Crew::~Crew() {
  for (Member& member : members_) {
    if (member.thread.joinable()) member.thread.detach();
  }
}

std::shared_ptr<Crew> Crew::start(const PollerGroupOptions& options) {
  auto crew = std::make_shared<Crew>(options);
  const HostSignalsBlocked blocked;
  std::unique_lock lock(crew->mutex_);
  Error failure;
  std::size_t launched = 0;
  try {
    for (; launched < crew->members_.size(); ++launched, ++crew->working_) {
      crew->members_[launched].thread = std::thread([crew, launched] { crew->work(launched); });
    }
  } catch (const std::system_error& error) {
    failure = system_failure("cannot start a poller thread", error.code().value());
  }
  crew->changed_.wait(lock, [&] { return crew->started_ == launched; });
  if (crew->pin_error_ != 0) failure = system_failure("cannot pin a poller to its CPU", crew->pin_error_);
  lock.unlock();
  if (!failure) return crew;
  crew->request_stop();
  crew->join();
  throw Error(failure);
}

void Crew::work(std::size_t index) noexcept {
  Member& member = members_[index];
  name_this_thread(options_.tag, index);
  // An unpinned poller is set free, as it would otherwise inherit the CPU of a pinned thread that started it.
  const int pin_error = pin_this_thread(options_.pin ? std::vector{member.seat.cpu} : allowed_cpus_);
  PollerCore::current = member.poller.get();
  member.poller->note_driver();
  if (options_.hooks.on_start) options_.hooks.on_start(index);
  {
    const std::lock_guard lock(mutex_);
    if (options_.pin && pin_error != 0) pin_error_ = pin_error;
    ++started_;
    changed_.notify_all();
  }

  drive(*member.poller, options_, index, options_.yield || member.seat.shared);

  if (options_.hooks.on_stop) options_.hooks.on_stop(index);
  member.seat.lease = {};
  const std::lock_guard lock(mutex_);
  --working_;
  changed_.notify_all();
}

void Crew::request_stop() noexcept {
  for (const Member& member : members_) member.poller->request_stop();
}

bool Crew::join() noexcept {
  std::unique_lock lock(mutex_);
  if (give_up_at_ == decltype(give_up_at_){})
    give_up_at_ = std::chrono::steady_clock::now() + options_.poller.stuck_timeout;
  if (!changed_.wait_until(lock, give_up_at_, [this] { return working_ == 0; })) {
    if (!std::exchange(gave_up_, true)) {
      log_warning("a poller has not stopped within " + std::to_string(options_.poller.stuck_timeout.count()) +
                  " ms, so one of its callbacks is blocking; going on without it");
    }
    return false;
  }
  std::vector<std::thread> threads;
  for (Member& member : members_) threads.push_back(std::move(member.thread));
  lock.unlock();  // the threads' thread_local destructors may call back in
  for (std::thread& thread : threads) {
    if (thread.joinable()) thread.join();
  }
  return true;
}

RunState Crew::state() const noexcept {
  const auto is_running = [](const Member& member) { return member.poller->state() == RunState::running; };
  if (std::all_of(members_.begin(), members_.end(), is_running)) return RunState::running;
  const std::lock_guard lock(mutex_);
  return working_ == 0 ? RunState::stopped : RunState::stopping;
}

std::vector<PollerHandle> Crew::pollers() const {
  std::vector<PollerHandle> handles;
  handles.reserve(members_.size());
  for (const Member& member : members_) handles.push_back(member.poller->handle());
  return handles;
}

std::vector<int> Crew::cpus() const {
  std::vector<int> cpus;
  for (const Member& member : members_) {
    if (options_.pin) cpus.push_back(member.seat.cpu);
  }
  return cpus;
}

}  // namespace cqpoll::detail
