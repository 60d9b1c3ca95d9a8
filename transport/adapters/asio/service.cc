#include "transport/adapters/asio/service.h"

#include <thread>

#include "transport/adapters/asio/drive.h"
#include "transport/adapters/asio/waitlist.h"

namespace cqpoll::detail {

std::shared_ptr<Drive> Service::drive() const {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<Drive> drive = drive_.lock();
  return drive && drive->is_running() ? drive : nullptr;
}

void Service::set_drive(const std::shared_ptr<Drive>& drive) {
  const std::lock_guard lock(mutex_);
  if (const auto present = drive_.lock(); present && present->is_running())
    throw Error(Errc::invalid_option, "an io_context can have only one driver; give its poller to each transport");
  drive_ = drive;
}

void Service::add(Waitlist& waitlist) {
  const std::lock_guard lock(mutex_);
  waitlists_.insert(&waitlist);
}

void Service::remove(Waitlist& waitlist, const std::shared_ptr<Monitor>& closed) {
  const std::lock_guard lock(mutex_);
  waitlists_.erase(&waitlist);
  if (closing_.size() == closing_.capacity()) std::erase_if(closing_, [](const auto& each) { return each.expired(); });
  closing_.emplace_back(closed);
}

void Service::linger() {
  const Monitor::Deadline deadline = Monitor::Deadline::clock::now() + std::chrono::seconds(1);
  const std::shared_ptr<Drive> driven = drive();
  std::unique_lock lock(mutex_);
  const std::vector<std::weak_ptr<Monitor>> closing = std::exchange(closing_, {});
  lock.unlock();
  for (const auto& each : closing) {
    const std::shared_ptr<Monitor> monitor = each.lock();
    if (!monitor || PollerHandle::is_any_current()) continue;
    Monitor::Lock held = monitor->lock();
    wait_on(
        *monitor, held, driven.get(), [&] { return monitor->is_over(); }, deadline);
  }
}

// Handlers may own streams, so they go first.
void Service::shutdown() {
  is_shut_down_.store(true);
  {
    OperationQueue abandoned;
    const std::lock_guard lock(mutex_);
    for (Waitlist* waitlist : waitlists_) waitlist->move_all_to(abandoned);
  }
  while (handovers_.load() != 0) std::this_thread::yield();
  linger();
}

}  // namespace cqpoll::detail
