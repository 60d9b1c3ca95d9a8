#pragma once

#include <functional>
#include <utility>

#include "runtime/process.h"

namespace cqpoll::detail {

// A descriptor that a forked child closes at once, so that the child neither hides this process's death from its peers
// nor keeps its ports. Any thread may use one.
class UninheritedFd {
 public:
  UninheritedFd() = default;
  // Calls `open` under the process lock, so that no fork can come before the descriptor is recorded. If `open` returns
  // -1, the object is empty and errno is kept.
  explicit UninheritedFd(const std::function<int()>& open);
  UninheritedFd(UninheritedFd&& other) noexcept : fd_(std::exchange(other.fd_, -1)), generation_(other.generation_) {}
  UninheritedFd& operator=(UninheritedFd other) noexcept {
    std::swap(fd_, other.fd_);
    std::swap(generation_, other.generation_);
    return *this;
  }
  ~UninheritedFd();

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

  // Hands the descriptor to the caller, who must close it. Forked children inherit it from then on.
  int release();

  // Called in a forked child by the fork handler, which holds the process lock.
  static void close_all() noexcept;

 private:
  int fd_ = -1;
  ForkGeneration generation_;
};

}  // namespace cqpoll::detail
