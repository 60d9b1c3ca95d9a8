#include "runtime/poller_core.h"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <span>
#include <thread>

#include "runtime/log.h"

namespace cqpoll::detail {
namespace {

// Tasks have a budget too, so that a flood of them cannot starve the sources.
constexpr std::size_t kTasksPerTurn = 256;

void watch(const UniqueFd& epoll, int fd) {
  epoll_event event{EPOLLIN, {}};
  event.data.fd = fd;
  if (::epoll_ctl(epoll.get(), EPOLL_CTL_ADD, fd, &event) != 0) throw system_failure("cannot wait on the source");
}

class FunctionTask final : public Task {
 public:
  void run() noexcept override {
    const std::unique_ptr<FunctionTask> self(this);
    function();
  }

  std::function<void()> function;
};

}  // namespace

SourceEntry::SourceEntry(std::shared_ptr<PollerCore> in, std::shared_ptr<Source> of)
    : poller(std::move(in)), source(std::move(of)), join(*this, &PollerCore::join), leave(*this, &PollerCore::leave) {}

void SourceEntry::Step::run() noexcept { (*membership.poller.*action)(membership); }

PollerCore::PollerCore(const PollerOptions& options)
    : options_(options),
      epoll_(::epoll_create1(EPOLL_CLOEXEC), "epoll_create"),
      wake_fd_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd") {
  if (options.batch == 0) throw Error(Errc::invalid_option, "a poller's batch must be at least 1");
  watch(epoll_, wake_fd_.get());
}

std::shared_ptr<SourceEntry> PollerCore::add(std::shared_ptr<Source> source) {
  if (!source) throw Error(Errc::invalid_option, "cannot add a null source");
  auto membership = std::make_shared<SourceEntry>(shared_from_this(), std::move(source));
  if (!options_.use_polling) {
    const int fd = membership->source->descriptor();
    if (fd < 0) {
      throw Error(Errc::cannot_sleep,
                  "the source has no descriptor to sleep on: give its queue a completion channel, "
                  "or set use_polling");
    }
    membership->descriptor = UniqueFd(::fcntl(fd, F_DUPFD_CLOEXEC, 0), "cannot duplicate the source's descriptor");
    watch(epoll_, membership->descriptor.get());
  }
  if (post(membership->join)) return membership;
  unwatch(*membership);
  return nullptr;
}

// Taken while stopping too: until the poller has stopped, it may be inside the source.
void SourceEntry::remove(std::function<void()> done) noexcept {
  if (removed.exchange(true)) {  // by its scope, maybe just now
    if (done && !poller->post(done, Inbox::Admit::until_stopped)) done();
    return;
  }
  on_removed = std::move(done);
  self = shared_from_this();
  if (!poller->post(leave, Inbox::Admit::until_stopped)) finish_removal();
}

void SourceEntry::release(const ReleaseToken& hold) noexcept {
  remove({});
  PollerCore::wait_or_hold(poller->handle(), hold);
}

void SourceEntry::finish_removal() noexcept {
  const std::shared_ptr<SourceEntry> last_use = std::move(self);
  const std::function<void()> done = std::exchange(on_removed, nullptr);
  leave_scope();
  if (const LibraryCallGuard guard(poller->generation_); guard && !poller->is_abandoned()) {
    source.reset();
  } else {
    leak(last_use);
  }
  if (done) done();
}

void PollerCore::join(SourceEntry& membership) { members_.push_back(&membership); }

void PollerCore::leave(SourceEntry& membership) {
  std::erase(members_, &membership);
  unwatch(membership);
  membership.finish_removal();
}

void PollerCore::unwatch(SourceEntry& membership) noexcept {
  if (membership.descriptor) ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, membership.descriptor.get(), nullptr);
  membership.descriptor = {};
}

bool PollerCore::post(Task& task, Inbox::Admit admit) noexcept {
  const Inbox::Push result = inbox_.push(task, admit);
  if (result == Inbox::Push::queued_for_sleeper) wake();
  return result != Inbox::Push::refused;
}

bool PollerCore::post(std::function<void()>& task, Inbox::Admit admit) {
  auto* node = new FunctionTask;
  node->function.swap(task);
  if (post(*node, admit))
    return true;  // NOLINT(clang-analyzer-cplusplus.NewDeleteLeaks): an accepted task frees itself
  node->function.swap(task);
  delete node;
  return false;
}

bool PollerCore::wait_or_hold(const PollerHandle& poller, const Resource::ReleaseToken& hold) noexcept {
  if (poller.synchronize()) return true;
  PollerCore& core = *poller.core_;
  const std::uintptr_t driver = core.driver_.load();
  if (!core.is_abandoned() && (driver == this_thread() || driver == 0)) return true;  // between this thread's own turns
  if (!hold) return false;
  std::function<void()> let_go = [hold] {};
  if (!core.post(let_go, Inbox::Admit::until_stopped) && core.is_abandoned()) leak(hold);
  return false;
}

Error PollerCore::refusal_of(const PollerHandle& poller, const std::string& what) {
  const std::error_code code = poller.core_ ? poller.core_->refusal() : Errc::stopped;
  return {code, what + ": " + (is_exiting() ? "the process is exiting" : code.message())};
}

void PollerCore::abandon() noexcept {
  abandoned_.store(true);
  if (inbox_.abandon()) wake();
  const std::lock_guard lock(mutex_);
  progress_.notify_all();
}

void PollerCore::finish_exit() noexcept {
  const auto deadline = std::chrono::steady_clock::now() + options_.stuck_timeout;
  while ((driver_.load() & kInTurn) != 0 && driver_.load() != (this_thread() | kInTurn)) {
    if (std::chrono::steady_clock::now() > deadline)
      return log_warning("a poller's callback is blocking; exiting without it");
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

// The doorbell is still the parent's, so nobody is woken.
void PollerCore::on_fork() noexcept {
  abandoned_.store(true);
  inbox_.abandon();
  if (current == this) current = nullptr;
}

void PollerCore::request_stop() noexcept {
  if (inbox_.begin_stop()) wake();
}

void PollerCore::wake() const noexcept { ::eventfd_write(wake_fd_.get(), 1); }

bool PollerCore::prepare_to_sleep() noexcept {
  if (options_.use_polling || !inbox_.is_quiet()) return false;
  armed_ = true;
  for (SourceEntry* member : members_) {
    if (!member->removed.load() && !member->source->arm()) return false;
  }
  // A completion queued just before the arming raises no event, so look again before sleeping.
  if (drain_sources() != 0 || !inbox_.try_fall_asleep()) return false;
  meter_.note_sleep();
  return true;
}

std::size_t PollerCore::attend_inbox() noexcept {
  if (abandoned_.load()) {
    if (!members_.empty()) leak(std::make_shared<std::vector<SourceEntry*>>(std::exchange(members_, {})));
    return 0;
  }
  if (std::exchange(armed_, false)) {
    inbox_.wake_up();
    consume_events();
  }
  const RunState state = inbox_.state();
  if (state == RunState::running) return run_tasks(kTasksPerTurn);
  if (state == RunState::stopped) return abandoned_.load() ? attend_inbox() : 0;
  stop();
  return 1;
}

std::size_t PollerCore::run_tasks(std::size_t budget) noexcept {
  std::size_t count = 0;
  inbox_.collect();
  for (Task* task = nullptr; count < budget && !abandoned_.load() && (task = inbox_.pop()) != nullptr; ++count)
    task->run();
  return count;
}

void PollerCore::consume_events() noexcept {
  std::array<epoll_event, 64> events{};
  const int count = ::epoll_wait(epoll_.get(), events.data(), static_cast<int>(events.size()), 0);
  for (const epoll_event& event : std::span(events).first(static_cast<std::size_t>(std::max(count, 0)))) {
    const int fd = event.data.fd;
    if (eventfd_t rings = 0; fd == wake_fd_.get()) ::eventfd_read(fd, &rings);
    for (SourceEntry* member : members_) {
      if (member->descriptor.get() == fd && !member->removed.load()) member->source->consume_events();
    }
  }
}

void PollerCore::stop() noexcept {
  while (run_tasks(kTasksPerTurn) != 0) {
  }
  for (SourceEntry* member : std::exchange(members_, {})) {
    if (!member->removed.load() && !abandoned_.load()) member->source->on_stop();
    unwatch(*member);
  }
  while (!inbox_.try_finish_stop() && !abandoned_.load()) run_tasks(kTasksPerTurn);
  const std::lock_guard lock(mutex_);
  stuck_ = false;
  progress_.notify_all();
}

// Owns itself while it is queued, as the waiter may give up first.
class PollerCore::Barrier final : public Task {
 public:
  void run() noexcept override {
    const std::shared_ptr<Barrier> last_use = std::move(self);
    const std::lock_guard lock(current->mutex_);
    passed = true;
    current->stuck_ = false;
    current->progress_.notify_all();
  }

  std::shared_ptr<Barrier> self;
  bool passed = false;
};

bool PollerCore::synchronize() noexcept {
  if (state() == RunState::stopped) return !abandoned_.load();
  const std::uintptr_t driver = driver_.load() & ~kInTurn;
  if (current != nullptr || driver == this_thread() || driver == 0) return false;

  const auto barrier = std::make_shared<Barrier>();
  barrier->self = barrier;
  if (!post(*barrier)) barrier->self.reset();
  std::unique_lock lock(mutex_);
  const auto is_through = [&] { return barrier->passed || state() == RunState::stopped; };
  // One timeout is enough, however many objects are destroyed behind the same stuck callback.
  const auto deadline = std::chrono::steady_clock::now() + options_.stuck_timeout;
  const auto slice = options_.changes_threads ? std::chrono::milliseconds(1) : options_.stuck_timeout;
  do {
    if (progress_.wait_for(lock, slice, [&] { return is_through() || stuck_; }))
      return is_through() && !abandoned_.load();
    if (driver_.load() == 0) return false;  // the turn is over, and there may never be another
  } while (std::chrono::steady_clock::now() < deadline);
  stuck_ = true;
  progress_.notify_all();
  log_warning("a poller has not answered for " + std::to_string(options_.stuck_timeout.count()) +
              " ms, so one of its callbacks is blocking; going on without it");
  return false;
}

}  // namespace cqpoll::detail
