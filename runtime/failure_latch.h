#pragma once

#include <functional>
#include <utility>

#include "cqpoll/error.h"
#include "runtime/log.h"

namespace cqpoll::detail {

// Tells a source's owner, once, that its queue has failed.
class FailureLatch {
 public:
  explicit FailureLatch(std::function<void(const Error&)> on_failure) : on_failure_(std::move(on_failure)) {}

  bool has_failed() const { return has_failed_; }

  void fail(const char* call) {
    if (std::exchange(has_failed_, true)) return;
    const Error error(Errc::device_failure, std::string(call) + " failed; remove the source and make a new queue");
    on_failure_ ? on_failure_(error) : log_warning(error.what());
  }

 private:
  const std::function<void(const Error&)> on_failure_;
  bool has_failed_ = false;
};

}  // namespace cqpoll::detail
