#include "cqpoll/poller.h"

#include <utility>

#include "runtime/poller_core.h"

namespace cqpoll {

using detail::PollerCore;

Registration::Registration() noexcept = default;
Registration::Registration(Registration&& other) noexcept = default;

Registration& Registration::operator=(Registration&& other) noexcept {
  Registration replaced(std::move(other));
  std::swap(entry_, replaced.entry_);
  return *this;
}

Registration::~Registration() {
  if (entry_) entry_->release({});
}

void Registration::remove(std::function<void()> done) noexcept {
  if (const std::shared_ptr<detail::SourceEntry> entry = std::move(entry_)) {
    entry->remove(std::move(done));
  } else if (done) {
    done();
  }
}

Registration::operator bool() const noexcept { return entry_ && !entry_->removed.load(); }
std::shared_ptr<detail::Resource> resource_of(const Registration& handle) { return handle.entry_; }

Registration PollerHandle::add(std::shared_ptr<Source> source) const {
  Registration registration;
  if (state() == RunState::running) registration.entry_ = core_->add(std::move(source));
  if (!registration) throw PollerCore::refusal_of(*this, "cannot add a source");
  detail::join_current_scope(registration.entry_);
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

void PollerHandle::yield_when_idle() const noexcept {
  if (core_) core_->yield_when_idle();
}

void PollerHandle::request_stop() const noexcept {
  if (core_) core_->request_stop();
}

RunState PollerHandle::state() const noexcept { return core_ ? core_->state() : RunState::stopped; }

PollerStats PollerHandle::stats() const noexcept { return core_ ? core_->counters().read() : PollerStats(); }

bool PollerHandle::is_current() const noexcept { return core_ && core_.get() == PollerCore::current; }

bool PollerHandle::is_any_current() noexcept { return PollerCore::current != nullptr; }

Poller::Poller(const PollerOptions& options) : core_(std::make_shared<PollerCore>(options)) {
  detail::add_exit_fork_listener(core_);
}

Poller::~Poller() {
  core_->request_stop();
  if (PollerCore::current == core_.get()) {
    // One of the poller's own callbacks is destroying it. The turn that is under way finishes the stop.
    core_->self_until_turn_ends = core_;
  } else {
    poll_once();
  }
}

int Poller::descriptor() const noexcept { return core_->descriptor(); }

}  // namespace cqpoll
