#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <system_error>

#include "cqpoll/error.h"

namespace cqpoll::detail {

// Decides, on any thread, whether a connection takes a message or an operation. What comes from another thread is
// reserved here until it is in the TxQueue. So the end of stream can wait for it, and a message that the poller itself
// sends cannot overtake it.
class SendGate {
 public:
  SendGate(std::size_t max_message_size, std::size_t queue_limit)
      : max_message_size_(max_message_size), queue_limit_(queue_limit) {}

  // Any thread may call this group.

  // Returns the reason to refuse a message of that size, if there is one.
  std::error_code check(std::size_t size) const {
    const std::uint64_t word = word_.load();
    if ((word & kClosed) != 0) return reason();
    if (size > max_message_size_.load()) return Errc::message_too_large;
    if (word + queued_bytes_.load() >= queue_limit()) return Errc::would_block;
    return {};
  }
  // Whether check() would pass and nothing is reserved, so that the poller may queue the message directly.
  bool is_clear_for(std::size_t size) const {
    return word_.load() == 0 && size <= max_message_size_.load() && queued_bytes_.load() < queue_limit();
  }
  std::size_t queued_bytes() const { return (word_.load() & ~kClosed) + queued_bytes_.load(); }
  // From here on, a message that keeps much more memory than its size is worth copying.
  bool is_quarter_full() const { return queued_bytes() >= queue_limit() / 4; }
  // Returns false if the gate is closed. Otherwise unreserve() must follow, with the same cost.
  bool reserve(std::size_t cost) {
    std::uint64_t word = word_.load();
    while ((word & kClosed) == 0) {
      if (word_.compare_exchange_weak(word, word + cost)) return true;
    }
    return false;
  }
  void unreserve(std::size_t cost) { word_.fetch_sub(cost); }

  // Returns whether the gate was open.
  bool close() { return (word_.fetch_or(kClosed) & kClosed) == 0; }
  bool is_open() const { return (word_.load() & kClosed) == 0; }
  bool is_closed_and_empty() const { return word_.load() == kClosed; }
  // Why a closed gate refuses.
  std::error_code reason() const { return has_failure_.load() ? failure_ : Errc::closed; }
  std::size_t queue_limit() const { return queue_limit_.load(); }
  void lower_queue_limit(std::size_t bytes) { queue_limit_.store(std::clamp<std::size_t>(bytes, 1, queue_limit())); }
  std::size_t max_message_size() const { return max_message_size_.load(); }

  // For a sender that was told Errc::would_block. Returns true if the caller must have the poller call
  // watch_writable(), and false if an earlier caller has seen to that.
  bool request_writable() {
    Writable idle = Writable::idle;
    return writable_.compare_exchange_strong(idle, Writable::requested);
  }

  // For a caller that could not tell the poller after all.
  void withdraw_writable_request() { writable_.store(Writable::idle); }

  // Only the poller may make the remaining calls.

  void watch_writable() { writable_.store(Writable::watching); }
  // Returns true once after watch_writable(), when half of the queue is free.
  bool take_writable() {
    if (writable_.load() != Writable::watching) return false;
    if (queued_bytes() > queue_limit() / 2) return false;
    writable_.store(Writable::idle);
    return true;
  }

  void limit_message_size(std::size_t size) { max_message_size_.store(std::min(size, max_message_size_.load())); }
  // Relaxed: a stale figure only moves the limit by one message. A store of the same figure would still take the cache
  // line from the threads that send.
  void note_queued_bytes(std::size_t bytes) {
    if (queued_bytes_.load() != bytes) queued_bytes_.store(bytes, std::memory_order_relaxed);
  }
  void add_queued_bytes(std::size_t bytes) { note_queued_bytes(queued_bytes_.load() + bytes); }
  // Closes the gate, and makes `failure` its reason(). It may be called only once.
  void close_with(std::error_code failure) {
    failure_ = failure;
    has_failure_.store(static_cast<bool>(failure));
    close();
  }

 private:
  enum class Writable : std::uint8_t { idle, requested, watching };

  static constexpr std::uint64_t kClosed = std::uint64_t{1} << 63;

  std::atomic<std::uint64_t> word_{0};  // kClosed, and the sum of the reserved costs
  std::atomic<std::size_t> queued_bytes_{0};
  std::atomic<std::size_t> max_message_size_;
  std::atomic<std::size_t> queue_limit_;
  std::atomic<Writable> writable_{Writable::idle};
  std::atomic<bool> has_failure_{false};
  std::error_code failure_;
};

}  // namespace cqpoll::detail
