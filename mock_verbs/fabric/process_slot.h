#pragma once

#include <linux/futex.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>

#include "mock_verbs/fabric/verb.h"

namespace cqpoll::mock {

#if defined(__aarch64__)
inline constexpr std::size_t kCacheLine = 128;  // as in Kunpeng's last-level cache
#else
inline constexpr std::size_t kCacheLine = 64;
#endif

// The kinds of object that a process's agent can be notified to service.
enum class Topic : std::uint8_t { completion_queues, shared_receive_queues, queue_pairs, contexts, mailboxes };
inline constexpr std::size_t kTopicCount = 5;

// The state of one process that every other process on the fabric may read. It lives in shared memory.
struct ProcessSlot {
  // Identifies the process that holds this slot, and tells it apart from earlier and later holders. The word is a
  // robust futex, which holds the thread id of the process's agent while the process lives. The kernel marks the word
  // when that thread ends for any reason, so one load detects a death, without a system call.
  alignas(kCacheLine) std::atomic<std::uint32_t> incarnation{0};
  std::atomic<std::int32_t> pid{0};
  std::atomic<std::uint64_t> pid_namespace{0};
  // The futex on which the agent sleeps. It has one bit for each Topic, and one more bit that only makes the agent
  // check its timers.
  alignas(kCacheLine) std::atomic<std::uint32_t> wake_word{0};

  std::array<std::atomic<std::uint32_t>, kObjectNames.size()> live_objects{};

  static bool is_alive(std::uint32_t incarnation) {
    return incarnation != 0 && (incarnation & ~std::uint32_t{FUTEX_TID_MASK}) == 0;
  }
  static constexpr std::uint32_t bit(Topic topic) { return 1U << static_cast<unsigned>(topic); }

  // Any thread of any process may call these two functions.
  void notify(Topic topic) { set_wake_bits(bit(topic)); }
  void wake() { set_wake_bits(1U << kTopicCount); }

  // Only the agent calls this. Returns the bits that have been set since the last call, or 0 if `deadline` came first.
  std::uint32_t wait_for_notification(std::chrono::steady_clock::time_point deadline);

 private:
  void set_wake_bits(std::uint32_t bits);
};

// Identifies this process's PID namespace. A process id from a different namespace has no meaning in this process.
std::uint64_t own_pid_namespace();

}  // namespace cqpoll::mock
