#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>

#include "mock_verbs/fabric/descriptor.h"

namespace cqpoll::mock {

struct Event {
  void* subject = nullptr;  // the front end's object; null for events of a port or device
  int type = 0;
  int port = 0;
};

// A completion channel, or a context's asynchronous events. Any thread.
class EventQueue {
 public:
  EventQueue();

  // Readable while an event waits. The program may make it non-blocking.
  int descriptor() const { return tokens_.get(); }

  void push(Event event);
  // Blocks if the descriptor does. On failure returns false with errno set.
  bool pop(Event& event);

  // Once it is empty, the descriptor stays readable and pop() fails with EIO.
  void hang_up();

  // Returns false if that is more than was popped.
  bool acknowledge(void* subject, unsigned count);
  // Drops the events that nobody has popped, as the subject is being destroyed.
  void withdraw(void* subject);
  // Returns how many are still unacknowledged after `patience`.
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
