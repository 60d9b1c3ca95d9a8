#include "transport/adapters/asio/context_service.h"

#include <thread>

#include "transport/adapters/asio/context_poller.h"

namespace cqpoll::detail {

ContextService::State& ContextService::state() {
  if (state_->generation.is_inherited()) state_ = make_uninherited<State>();
  return *state_;
}

std::shared_ptr<ContextPoller> ContextService::poller() {
  const std::lock_guard lock(state().mutex);
  std::shared_ptr<ContextPoller> present = state_->poller.lock();
  return present && present->is_running() ? present : nullptr;
}

void ContextService::set_poller(const std::shared_ptr<ContextPoller>& poller) {
  const std::lock_guard lock(state().mutex);
  if (const auto present = state_->poller.lock(); present && present->is_running()) {
    throw Error(Errc::invalid_option, "an io_context can have only one driver; give its poller to each transport");
  }
  state_->poller = poller;
}

void ContextService::add(OperationOwner& owner) {
  const std::lock_guard lock(state().mutex);
  state_->owners.insert(&owner);
}

void ContextService::remove(OperationOwner& owner) {
  const std::lock_guard lock(state().mutex);
  state_->owners.erase(&owner);
}

void ContextService::shutdown() {
  is_shut_down_.store(true);
  {
    OperationQueue abandoned;  // declared before the lock, because destroying a stream calls remove()
    const std::lock_guard lock(state().mutex);
    for (OperationOwner* owner : state_->owners) owner->move_all_to(abandoned);
  }
  while (state_->post_guards.load() != 0) std::this_thread::yield();
}

}  // namespace cqpoll::detail
