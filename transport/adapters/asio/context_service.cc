#include "transport/adapters/asio/context_service.h"

#include <thread>

#include "transport/adapters/asio/context_poller.h"

namespace cqpoll::detail {

ContextService::State& ContextService::state() {
  State* present = state_.load();
  if (!present->generation.is_inherited()) return *present;
  auto fresh = std::make_unique<State>();
  if (!state_.compare_exchange_strong(present, fresh.get())) return *present;
  keep_for_ever(fresh.get());
  return *fresh.release();
}

std::shared_ptr<ContextPoller> ContextService::poller() {
  const std::lock_guard lock(state().mutex);
  std::shared_ptr<ContextPoller> present = state().poller.lock();
  return present && present->is_running() ? present : nullptr;
}

void ContextService::set_poller(const std::shared_ptr<ContextPoller>& poller) {
  const std::lock_guard lock(state().mutex);
  if (const auto present = state().poller.lock(); present && present->is_running()) {
    throw Error(Errc::invalid_option, "an io_context can have only one driver; give its poller to each transport");
  }
  state().poller = poller;
}

void ContextService::add(OperationOwner& owner) {
  const std::lock_guard lock(state().mutex);
  state().owners.insert(&owner);
}

void ContextService::remove(OperationOwner& owner) {
  const std::lock_guard lock(state().mutex);
  state().owners.erase(&owner);
}

void ContextService::shutdown() {
  is_shut_down_.store(true);
  {
    OperationQueue abandoned;  // declared before the lock, because destroying a stream calls remove()
    const std::lock_guard lock(state().mutex);
    for (OperationOwner* owner : state().owners) owner->move_all_to(abandoned);
  }
  while (state().post_guards.load() != 0) std::this_thread::yield();
}

}  // namespace cqpoll::detail
