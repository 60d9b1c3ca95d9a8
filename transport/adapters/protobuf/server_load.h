#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace cqpoll::detail {

// The unfinished calls and the memory of all of a server's connections. Every poller writes to these counts, so each is
// kept only if it has a limit. Any thread may call.
class ServerLoad {
 public:
  ServerLoad(std::size_t max_calls, std::size_t max_bytes) : max_calls_(max_calls), max_bytes_(max_bytes) {}

  // If this returns true, remove_call() must follow.
  bool try_add_call() {
    if (max_bytes_ != SIZE_MAX && bytes_.load() >= max_bytes_) return false;
    if (max_calls_ == SIZE_MAX) return true;
    std::size_t calls = calls_.load();
    while (calls < max_calls_ && !calls_.compare_exchange_weak(calls, calls + 1)) {
    }
    return calls < max_calls_;
  }
  void remove_call() {
    if (max_calls_ != SIZE_MAX) --calls_;
  }
  void add_bytes(std::size_t bytes) {
    if (max_bytes_ != SIZE_MAX) bytes_ += bytes;
  }
  void remove_bytes(std::size_t bytes) {
    if (max_bytes_ != SIZE_MAX) bytes_ -= bytes;
  }

 private:
  const std::size_t max_calls_;
  const std::size_t max_bytes_;
  std::atomic<std::size_t> calls_{0};
  std::atomic<std::size_t> bytes_{0};
};

}  // namespace cqpoll::detail
