#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>

#include "mock_verbs/fabric/descriptor.h"

namespace cqpoll::mock {

struct Event {
  void* subject = nullptr;  // The front end's object, or null for an event of a port or a device.
  int type = 0;
  int port = 0;
};

// The queue behind a completion channel, a CM event channel, or a context's asynchronous events. Any thread may call
// it.
class EventQueue {
 public:
  EventQueue();

  // The descriptor is readable while an event is waiting. The program may make the descriptor non-blocking.
  int descriptor() const { return tokens_.get(); }

  void push(Event event);
  // Waits for an event, unless the descriptor is non-blocking. On failure, returns false with errno set.
  bool pop(Event& event);

  // After this call the descriptor stays readable for ever, and pop() fails with EIO once the queue is empty.
  void hang_up();

  // Returns false if `count` is more than the subject's popped and unacknowledged events.
  bool acknowledge(void* subject, unsigned count);
  // Drops the subject's events that have not been popped. Call this when the subject is being destroyed.
  void withdraw(void* subject);
  // Waits until the subject's popped events are acknowledged. Returns how many are still unacknowledged after
  // `timeout`.
  unsigned wait_for_acknowledgement(void* subject, std::chrono::seconds timeout);

 private:
  void add_token();

  Descriptor tokens_;
  std::mutex mutex_;
  std::condition_variable acknowledged_;
  bool hung_up_ = false;
  std::deque<Event> events_;
  std::map<void*, unsigned> unacknowledged_;
};

}  // namespace cqpoll::mock
