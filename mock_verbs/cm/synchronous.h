#pragma once

#include <mutex>

#include "mock_verbs/cm/id.h"

// A synchronous id has no event channel of the program's, so each call on it waits for its own result. Call these
// functions without the control lock.
namespace cqpoll::mock::cm {

// Waits for the next event of a synchronous id, and leaves the event in `id.event`. Throws if the event reports a
// failure.
void await_event(Id& id);

// Takes a step that an event will end, and waits for that on a synchronous id. On any other, a second thread may read
// the event and destroy the id as soon as the lock is released, so nothing may follow this.
template <class Step>
void start_operation(Id& id, Step step) {
  std::unique_lock lock = id.library->lock();
  step(*id.engine);
  const bool waits = id.is_synchronous;
  lock.unlock();
  if (waits) await_event(id);
}

}  // namespace cqpoll::mock::cm
