#pragma once

#include <cstdint>
#include <functional>
#include <utility>

// What an adapter needs in order to be safe at exit and in a forked child. Any thread may call.
namespace cqpoll {

// Remembers in which process an object was made. It takes no lock.
class ForkGeneration {
 public:
  ForkGeneration() noexcept;
  // True in a forked child, where the object is only a copy of the parent's object. The fork may have copied the
  // object's locks while they were held, and the threads that the object would wait for do not exist.
  bool is_inherited() const noexcept;

 private:
  std::uint32_t forks_;
};

// True from the moment that exit() reaches cqpoll's handler. It takes no lock.
bool is_exiting() noexcept;

// A descriptor that a forked child closes at once, so that the child neither hides this process's death from its peers
// nor keeps its ports. Opening, closing and releasing one briefly take a lock that fork() takes too.
class UninheritedFd {
 public:
  UninheritedFd() = default;
  // Calls `open` under that lock, so that no fork can come before the descriptor is recorded. If `open` returns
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

 private:
  int fd_ = -1;
  ForkGeneration generation_;
};

}  // namespace cqpoll
