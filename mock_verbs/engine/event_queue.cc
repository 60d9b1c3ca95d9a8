#include "mock_verbs/engine/event_queue.h"

#include <sys/eventfd.h>
#include <sys/uio.h>

namespace cqpoll::mock {

EventQueue::EventQueue() : tokens_(::eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE), "eventfd") {}

void EventQueue::add_token() {
  const eventfd_t token = 1;
  write_uncancelled(tokens_.get(), &token, sizeof(token));
}

void EventQueue::push(Event event) {
  {
    const std::lock_guard lock(mutex_);
    events_.push_back(event);
  }
  add_token();
}

bool EventQueue::pop(Event& event) {
  for (;;) {
    eventfd_t token = 0;
    if (::eventfd_read(tokens_.get(), &token) != 0) return false;
    const std::lock_guard lock(mutex_);
    if (events_.empty() && hung_up_) {
      add_token();
      errno = EIO;
      return false;
    }
    if (events_.empty()) continue;  // The token's event has been withdrawn.
    event = events_.front();
    events_.pop_front();
    if (event.subject != nullptr) ++unacknowledged_[event.subject];
    return true;
  }
}

void EventQueue::hang_up() {
  const std::lock_guard lock(mutex_);
  hung_up_ = true;
  add_token();
}

bool EventQueue::acknowledge(void* subject, unsigned count) {
  const std::lock_guard lock(mutex_);
  unsigned& owed = unacknowledged_[subject];
  const bool was_owed = count <= owed;
  owed -= was_owed ? count : owed;
  acknowledged_.notify_all();
  return was_owed;
}

void EventQueue::withdraw(void* subject) {
  const std::lock_guard lock(mutex_);
  const std::size_t withdrawn = std::erase_if(events_, [=](Event event) { return event.subject == subject; });
  for (std::size_t index = 0; index < withdrawn; ++index) {
    eventfd_t token = 0;
    const iovec into{&token, sizeof(token)};
    if (::preadv2(tokens_.get(), &into, 1, -1, RWF_NOWAIT) < 0) break;  // pop() skips any leftover token.
  }
}

unsigned EventQueue::wait_for_acknowledgement(void* subject, std::chrono::seconds timeout) {
  std::unique_lock lock(mutex_);
  if (!acknowledged_.wait_for(lock, timeout, [&] { return unacknowledged_[subject] == 0; })) {
    return unacknowledged_[subject];
  }
  unacknowledged_.erase(subject);
  return 0;
}

}  // namespace cqpoll::mock
