#pragma once

#include <mutex>

#include "mock_verbs/cm/id.h"

// A synchronous id was created without an event channel, so each call on the id waits for its own result. Call these
// functions without the control lock.
namespace cqpoll::mock::cm {

// Waits for the next event of a synchronous id, and leaves the event in `id.event`. Throws if the event reports a
// failure.
void await_event(Id& id);

// Runs `step`, with the control lock held, to start an operation that ends with an event. If the id is synchronous,
// also waits for the event. If the id is asynchronous, another thread may read the event and destroy the id as soon as
// the lock is released, so the caller must not touch the id afterwards.
template <class Step>
void start_operation(Id& id, Step step) {
  std::unique_lock lock = id.library->lock();
  step(*id.engine);
  const bool waits = id.is_synchronous;
  lock.unlock();
  if (waits) await_event(id);
}

}  // namespace cqpoll::mock::cm
