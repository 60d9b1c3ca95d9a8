#include "runtime/poller_core.h"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <chrono>
#include <thread>
#include <utility>

#include "runtime/log.h"
#include "runtime/out_of_memory.h"

namespace cqpoll::detail {
namespace {

void add_to_epoll(const UniqueFd& epoll, int fd) {
  epoll_event event{EPOLLIN, {}};
  event.data.fd = fd;
  if (::epoll_ctl(epoll.get(), EPOLL_CTL_ADD, fd, &event) != 0) throw system_failure("cannot wait on the source");
}

class FunctionTask final : public Task {
 public:
  void run() noexcept override {
    const std::unique_ptr<FunctionTask> self(this);
    unless_out_of_memory(std::ref(function));  // a task that must not be lost handles this itself
  }

  std::function<void()> function;
};

}  // namespace

// These are not inline variables, because the loader would share those between plug-ins that each link the library.
constinit thread_local PollerCore* PollerCore::current = nullptr;
constinit thread_local bool PollerCore::is_blocking_thread = false;
constinit thread_local bool PollerCore::is_lingering_at_exit = false;

SourceEntry::SourceEntry(std::shared_ptr<PollerCore> core, std::shared_ptr<Source> added)
    : poller(std::move(core)),
      source(std::move(added)),
      attach(*this, &PollerCore::attach),
      detach(*this, &PollerCore::detach) {}

void SourceEntry::EntryTask::run() noexcept { (*entry.poller.*action)(entry); }

PollerCore::PollerCore(const PollerOptions& options)
    : options_(options), epoll_(make_epoll()), wake_fd_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd") {
  if (options.batch == 0) throw Error(Errc::invalid_option, "a poller's batch must be at least 1");
  add_to_epoll(epoll_, wake_fd_.get());
}

std::shared_ptr<SourceEntry> PollerCore::add(std::shared_ptr<Source> source) {
  if (!source) throw Error(Errc::invalid_option, "cannot add a null source");
  auto entry = std::make_shared<SourceEntry>(shared_from_this(), std::move(source));
  if (!options_.use_polling) {
    const int fd = entry->source->descriptor();
    if (fd < 0) {
      throw Error(Errc::cannot_sleep,
                  "the source has no descriptor to sleep on: give its queue a completion channel, "
                  "or set use_polling");
    }
    entry->descriptor =
        UniqueFd(::fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1), "cannot duplicate the source's descriptor");
    add_to_epoll(epoll_, entry->descriptor.get());
  }
  if (post(entry->attach)) return entry;
  unwatch(*entry);
  return nullptr;
}

// The removal is posted even to a poller that is stopping, because the poller may be inside the source until it has
// stopped.
void SourceEntry::remove(std::function<void()> done) noexcept {
  if (removed.exchange(true)) {  // the entry's scope has removed it, and that removal may not have finished
    if (done && !poller->post(done, Inbox::Admit::until_stopped)) done();
    return;
  }
  on_removed = std::move(done);
  self = shared_from_this();
  if (!poller->post(detach, Inbox::Admit::until_stopped)) finish_removal();
}

void SourceEntry::release(const ReleaseToken& token) noexcept {
  remove({});
  PollerCore::wait_or_hold(poller->handle(), token);
}

void SourceEntry::finish_removal() noexcept {
  const std::shared_ptr<SourceEntry> keep_alive = std::move(self);
  const std::function<void()> done = std::exchange(on_removed, nullptr);
  leave_scope();
  if (const LibraryCallGuard guard(poller->generation_); guard && !poller->is_abandoned()) {
    source.reset();
  } else {
    leak(keep_alive);
  }
  if (done) done();
}

void PollerCore::attach(SourceEntry& entry) {
  sources_.splice(sources_.end(), entry.unused_nodes, entry.unused_nodes.begin());
  if (dynamic_cast<LingeringSource*>(entry.source.get()) == nullptr) return;
  lingering_sources_.splice(lingering_sources_.end(), entry.unused_nodes);
}

void PollerCore::detach(SourceEntry& entry) {
  std::erase(sources_, &entry);
  std::erase(lingering_sources_, &entry);
  unwatch(entry);
  entry.finish_removal();
}

void PollerCore::unwatch(SourceEntry& entry) noexcept {
  if (entry.descriptor) ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, entry.descriptor.get(), nullptr);
  entry.descriptor = {};
}

bool PollerCore::post(Task& task, Inbox::Admit admit) noexcept {
  const Inbox::Push result = inbox_.push(task, admit);
  if (result == Inbox::Push::queued_for_sleeper) wake();
  return result != Inbox::Push::refused;
}

bool PollerCore::post(std::function<void()>& task, Inbox::Admit admit) {
  auto* node = new FunctionTask;
  node->function.swap(task);
  if (post(*node, admit)) {
    return true;  // NOLINT(clang-analyzer-cplusplus.NewDeleteLeaks): an accepted task frees itself
  }
  node->function.swap(task);
  delete node;
  return false;
}

bool PollerCore::wait_or_hold(const PollerHandle& poller, const Resource::ReleaseToken& token) noexcept {
  if (poller.synchronize()) return true;
  PollerCore& core = *poller.core_;
  const std::uintptr_t polling_thread = core.polling_thread_.load();
  // If this thread drives the poller, or no thread does, then the poller is between turns and no callback is running.
  if (!core.is_abandoned() && (polling_thread == this_thread() || polling_thread == 0)) return true;
  if (!token) return false;
  // This task runs after the callback that is running now. It does nothing, and its destruction drops the token.
  std::function<void()> drop_token = [token] {};
  if (!core.post(drop_token, Inbox::Admit::until_stopped) && core.is_abandoned()) leak(token);
  return false;
}

Error PollerCore::refusal_of(const PollerHandle& poller, const std::string& what) {
  const std::error_code code = poller.core_ ? poller.core_->refusal() : Errc::stopped;
  return {code, what + ": " + (is_exiting() ? "the process is exiting" : code.message())};
}

// The child shares `wake_fd_` with the parent, so it must not write to that descriptor.
void PollerCore::on_fork() noexcept {
  abandoned_.store(true);
  inbox_.abandon();
  if (current == this) current = nullptr;
}

void PollerCore::request_stop() noexcept {
  if (inbox_.begin_stop()) wake();
}

void PollerCore::wake() const noexcept { ::eventfd_write(wake_fd_.get(), 1); }

// The task that synchronize() waits for. It owns itself while it is queued, because the waiter may time out first.
class PollerCore::Barrier final : public Task {
 public:
  void run() noexcept override {
    const std::shared_ptr<Barrier> keep_alive = std::move(self);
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
  const std::uintptr_t polling_thread = polling_thread_.load() & ~kInTurn;
  if (current != nullptr || is_blocking_thread || polling_thread == this_thread() || polling_thread == 0) return false;

  const auto start = std::chrono::steady_clock::now();
  std::shared_ptr<Barrier> barrier;
  while (!unless_out_of_memory([&] { barrier = std::make_shared<Barrier>(); })) {
    if (std::chrono::steady_clock::now() > stuck_deadline(start)) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  barrier->self = barrier;
  if (!post(*barrier)) barrier->self.reset();
  std::unique_lock lock(mutex_);
  const auto is_done = [&] { return barrier->passed || state() == RunState::stopped; };
  // After one timeout, `stuck_` ends later waits at once. So the objects that are destroyed behind the same stuck
  // callback do not each wait in turn.
  const auto slice = options_.changes_threads ? std::chrono::milliseconds(1) : options_.stuck_timeout;
  do {
    if (progress_.wait_for(lock, slice, [&] { return is_done() || stuck_; })) return is_done() && !abandoned_.load();
    if (polling_thread_.load() == 0) return false;  // the turn is over, and there may never be another
  } while (std::chrono::steady_clock::now() < stuck_deadline(start));
  stuck_ = true;
  progress_.notify_all();
  unless_out_of_memory([this] {
    log_warning("a poller has not answered for " + std::to_string(options_.stuck_timeout.count()) +
                " ms, so one of its callbacks is blocking; going on without it");
  });
  return false;
}

}  // namespace cqpoll::detail
