#pragma once

#include <functional>
#include <string>
#include <utility>

#include "cqpoll/error.h"
#include "runtime/log.h"

namespace cqpoll::detail {

// Reports the first failure of a source's queue to the source's owner. Only the poller may call it.
class FailureLatch {
 public:
  explicit FailureLatch(std::function<void(const Error&)> on_failure) : on_failure_(std::move(on_failure)) {}

  bool has_failed() const { return has_failed_; }

  void fail(const char* call) {
    if (has_failed_) return;
    has_failed_ = true;
    const Error error(Errc::device_failure, std::string(call) + " failed; remove the source and make a new queue");
    if (on_failure_) {
      on_failure_(error);
    } else {
      log_warning(error.what());
    }
  }

 private:
  const std::function<void(const Error&)> on_failure_;
  bool has_failed_ = false;
};

}  // namespace cqpoll::detail
