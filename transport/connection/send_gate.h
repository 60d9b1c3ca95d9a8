#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <system_error>

#include "cqpoll/error.h"

namespace cqpoll::detail {

// Decides, on any thread, whether send() takes a message. Messages from other threads are counted from that decision
// until they reach the poller, so that end-of-stream can wait for them and the poller's own do not overtake them.
class Admission {
 public:
  Admission(std::size_t max_message_size, std::size_t queue_limit)
      : max_message_size_(max_message_size), queue_limit_(queue_limit) {}

  // Any thread.
  std::error_code check(std::size_t size) const {
    const std::uint64_t word = word_.load();
    if ((word & kClosed) != 0) return reason();
    if (size > max_message_size_.load()) return Errc::message_too_large;
    if (word + backlog_bytes_.load() >= queue_limit_) return Errc::would_block;
    return {};
  }
  // The poller may take a message straight into its backlog. The fast form of the checks above.
  bool is_clear_for(std::size_t size) const {
    return word_.load() == 0 && size <= max_message_size_.load() && backlog_bytes_.load() < queue_limit_;
  }
  // Returns false if closed. Otherwise arrive() must follow.
  bool depart(std::size_t cost) {
    for (std::uint64_t word = word_.load(); (word & kClosed) == 0;) {
      if (word_.compare_exchange_weak(word, word + cost)) return true;
    }
    return false;
  }
  void arrive(std::size_t cost) { word_.fetch_sub(cost); }
  // Returns whether it was open.
  bool close() { return (word_.fetch_or(kClosed) & kClosed) == 0; }
  bool is_open() const { return (word_.load() & kClosed) == 0; }
  bool is_closed_and_empty() const { return word_.load() == kClosed; }
  std::error_code reason() const { return has_failure_.load() ? failure_ : Errc::closed; }

  std::size_t max_message_size() const { return max_message_size_.load(); }

  // The poller.
  void limit_message_size(std::size_t size) { max_message_size_.store(std::min(size, max_message_size_.load())); }
  // Relaxed: a stale figure only moves the limit by a message.
  void note_backlog(std::size_t bytes) { backlog_bytes_.store(bytes, std::memory_order_relaxed); }
  bool is_half_free() const { return (word_.load() & ~kClosed) + backlog_bytes_.load() <= queue_limit_ / 2; }
  // At most once.
  void close_with(std::error_code failure) {
    failure_ = failure;
    has_failure_.store(static_cast<bool>(failure));
    close();
  }

 private:
  static constexpr std::uint64_t kClosed = std::uint64_t{1} << 63;

  std::atomic<std::uint64_t> word_{0};  // kClosed, and the cost of the messages on their way to the poller
  std::atomic<std::size_t> backlog_bytes_{0};
  std::atomic<std::size_t> max_message_size_;
  const std::size_t queue_limit_;
  std::atomic<bool> has_failure_{false};
  std::error_code failure_;
};

}  // namespace cqpoll::detail
