#pragma once

#include "cqpoll/poller.h"

namespace cqpoll::detail {

// A source that has work to finish when its poller stops. The poller goes on draining such sources, and running the
// tasks of post_until_stopped(), until all of them have finished. Only then does it call on_stop().
class LingeringSource : public Source {
 public:
  // Called before each of those turns. Returns whether the source needs another turn, and must return false within a
  // bounded time.
  virtual bool linger() noexcept = 0;
  // exit() has abandoned the poller, and the exiting thread is about to give the source those turns instead. The source
  // must call no code of the user's from now on, and gets no on_stop(). One of the source's own calls may be on the
  // stack, in which case that call never resumes.
  virtual void on_abandoned() noexcept = 0;
};

// A task that calls no code of the user's, and that a LingeringSource needs. It runs even on an abandoned poller.
class LingeringTask : public Task {
 protected:
  ~LingeringTask() = default;
};

}  // namespace cqpoll::detail
