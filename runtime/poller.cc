#include "cqpoll/poller.h"

#include <utility>

#include "runtime/poller_core.h"

namespace cqpoll {
namespace {

using detail::PollerCore;

// Marks this thread as inside the poller for one call.
class Turn {
 public:
  explicit Turn(PollerCore& core) : core_(core), before_(std::exchange(PollerCore::current, &core)) {
    core.begin_turn();
  }
  ~Turn() {
    if (core_.orphan) [[unlikely]] {
      finish_orphan();
    } else {
      end();
    }
  }

 private:
  void end() {
    core_.end_turn();
    PollerCore::current = before_;
  }
  [[gnu::noinline]] void finish_orphan() {
    const std::shared_ptr<PollerCore> last_use = std::move(core_.orphan);
    core_.poll_once();
    end();
  }

  PollerCore& core_;
  PollerCore* const before_;
};

}  // namespace

Registration::Registration() noexcept = default;
Registration::Registration(Registration&& other) noexcept = default;

Registration& Registration::operator=(Registration&& other) noexcept {
  Registration replaced(std::move(other));
  std::swap(membership_, replaced.membership_);
  return *this;
}

Registration::~Registration() {
  if (membership_) membership_->release({});
}

void Registration::remove(std::function<void()> done) noexcept {
  if (const std::shared_ptr<detail::SourceEntry> membership = std::move(membership_)) {
    membership->remove(std::move(done));
  } else if (done) {
    done();
  }
}

Registration::operator bool() const noexcept { return membership_ && !membership_->removed.load(); }
std::shared_ptr<detail::Resource> resource_of(const Registration& handle) { return handle.membership_; }

Registration PollerHandle::add(std::shared_ptr<Source> source) const {
  Registration registration;
  if (state() == RunState::running) registration.membership_ = core_->add(std::move(source));
  if (!registration) throw PollerCore::refusal_of(*this, "cannot add a source");
  detail::join_current_scope(registration.membership_);
  return registration;
}

std::error_code PollerHandle::post(Task& task) const noexcept {
  if (!core_) return Errc::stopped;
  return core_->post(task) ? std::error_code() : core_->refusal();
}

std::error_code PollerHandle::post(std::function<void()> task) const {
  if (!core_) return Errc::stopped;
  return core_->post(task) ? std::error_code() : core_->refusal();
}

bool PollerHandle::synchronize() const noexcept { return !core_ || core_->synchronize(); }

void PollerHandle::request_stop() const noexcept {
  if (core_) core_->request_stop();
}

RunState PollerHandle::state() const noexcept { return core_ ? core_->state() : RunState::stopped; }

PollerStats PollerHandle::stats() const noexcept { return core_ ? core_->meter().read() : PollerStats(); }

bool PollerHandle::is_current() const noexcept { return core_ && core_.get() == PollerCore::current; }

bool PollerHandle::is_any_current() noexcept { return PollerCore::current != nullptr; }

Poller::Poller(const PollerOptions& options) : core_(std::make_shared<PollerCore>(options)) {
  detail::add_exit_fork_listener(core_);
}

Poller::~Poller() {
  core_->request_stop();
  if (PollerCore::current == core_.get()) {
    core_->orphan = core_;
  } else {
    poll_once();
  }
}

std::size_t Poller::poll_once() noexcept {
  const Turn turn(*core_);
  return core_->poll_once();
}

bool Poller::prepare_to_sleep() noexcept {
  const Turn turn(*core_);
  return core_->prepare_to_sleep();
}

bool Poller::run_now(Task& task) noexcept {
  const Turn turn(*core_);
  if (core_->is_abandoned() || core_->state() != RunState::running) return false;
  task.run();
  return true;
}

int Poller::descriptor() const noexcept { return core_->descriptor(); }

}  // namespace cqpoll
