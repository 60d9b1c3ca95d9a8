#include "cqpoll/poller.h"

#include <utility>

#include "runtime/poller_core.h"

namespace cqpoll {
namespace {

using detail::PollerCore;

class FunctionTask final : public Task {
 public:
  explicit FunctionTask(std::function<void()> function) : function_(std::move(function)) {}

  void run() noexcept override {
    const std::unique_ptr<FunctionTask> self(this);
    function_();
  }

 private:
  std::function<void()> function_;
};

// Marks this thread as inside the poller for one call.
class Turn {
 public:
  explicit Turn(PollerCore& core) : before_(std::exchange(PollerCore::current, &core)) { core.note_driver(); }
  ~Turn() { PollerCore::current = before_; }

 private:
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
  if (!membership_) return;
  const std::shared_ptr<PollerCore> poller = membership_->poller;
  PollerCore::remove(std::move(membership_));
  poller->synchronize();
}

void Registration::remove(std::function<void()> done) noexcept {
  if (membership_) {
    membership_->on_removed = std::move(done);
    PollerCore::remove(std::move(membership_));
  } else if (done) {
    done();
  }
}

Registration PollerHandle::add(std::shared_ptr<Source> source) const {
  Registration registration;
  if (state() == RunState::running) registration.membership_ = core_->add(std::move(source));
  if (!registration) throw Error(Errc::stopped, "cannot add a source: the poller has stopped; start its group again");
  return registration;
}

std::error_code PollerHandle::post(Task& task) const noexcept {
  return core_ && core_->post(task) ? std::error_code() : Errc::stopped;
}

std::error_code PollerHandle::post(std::function<void()> task) const {
  auto* node = new FunctionTask(std::move(task));
  const std::error_code error = post(*node);
  if (error) delete node;
  return error;  // NOLINT(clang-analyzer-cplusplus.NewDeleteLeaks): an accepted task frees itself
}

bool PollerHandle::synchronize() const noexcept { return !core_ || core_->synchronize(); }

void PollerHandle::request_stop() const noexcept {
  if (core_) core_->request_stop();
}

RunState PollerHandle::state() const noexcept { return core_ ? core_->state() : RunState::stopped; }

bool PollerHandle::is_current() const noexcept { return core_ && core_.get() == PollerCore::current; }

Poller::Poller(const PollerOptions& options) : core_(std::make_shared<PollerCore>(options)) {}

Poller::~Poller() {
  core_->request_stop();
  if (PollerCore::current != core_.get()) poll_once();  // a callback that calls exit() never returns to its turn
}

std::size_t Poller::poll_once() noexcept {
  const Turn turn(*core_);
  return core_->poll_once();
}

bool Poller::prepare_to_sleep() noexcept {
  const Turn turn(*core_);
  return core_->prepare_to_sleep();
}

int Poller::descriptor() const noexcept { return core_->descriptor(); }

}  // namespace cqpoll
