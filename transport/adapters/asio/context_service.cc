#include "transport/adapters/asio/context_service.h"

#include <thread>
#include <utility>

#include "transport/adapters/asio/context_poller.h"
#include "transport/adapters/stream/weak_pointers.h"

namespace cqpoll::detail {

std::shared_ptr<ContextPoller> ContextService::poller() const {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<ContextPoller> present = poller_.lock();
  return present && present->is_running() ? present : nullptr;
}

void ContextService::set_poller(const std::shared_ptr<ContextPoller>& poller) {
  const std::lock_guard lock(mutex_);
  if (const auto present = poller_.lock(); present && present->is_running()) {
    throw Error(Errc::invalid_option, "an io_context can have only one driver; give its poller to each transport");
  }
  poller_ = poller;
}

void ContextService::add(OperationOwner& owner) {
  const std::lock_guard lock(mutex_);
  owners_.insert(&owner);
}

void ContextService::remove(OperationOwner& owner, const std::shared_ptr<Monitor>& closed) {
  const std::lock_guard lock(mutex_);
  owners_.erase(&owner);
  prune_and_append(closing_, closed);
}

void ContextService::linger() {
  const Monitor::Deadline deadline = Monitor::Deadline::clock::now() + std::chrono::seconds(1);
  const std::shared_ptr<ContextPoller> context_poller = poller();
  std::unique_lock lock(mutex_);
  const std::vector<std::weak_ptr<Monitor>> closing = std::exchange(closing_, {});
  lock.unlock();
  for (const auto& each : closing) {
    const std::shared_ptr<Monitor> monitor = each.lock();
    if (!monitor || PollerHandle::is_any_current()) continue;
    Monitor::Lock held = monitor->lock();
    const auto has_ended = [&] { return monitor->has_ended(); };
    poll_until(*monitor, held, context_poller.get(), has_ended, deadline);
  }
}

// A handler may own a stream, so the pending handlers are destroyed before linger() looks for closed streams.
void ContextService::shutdown() {
  is_shut_down_.store(true);
  {
    OperationQueue abandoned;  // declared before the lock, because destroying a stream calls remove()
    const std::lock_guard lock(mutex_);
    for (OperationOwner* owner : owners_) owner->move_all_to(abandoned);
  }
  while (post_guards_.load() != 0) std::this_thread::yield();
  linger();
}

}  // namespace cqpoll::detail
