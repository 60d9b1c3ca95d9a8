#pragma once

#include <linux/futex.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>

#include "mock_verbs/fabric/verb.h"

namespace cqpoll::mock {

inline constexpr std::size_t kCacheLine = 64;

// The kinds of object that a process's agent can be asked to look at.
enum class Topic : std::uint8_t { completion_queues, shared_receive_queues, queue_pairs, contexts, mailboxes };
inline constexpr std::size_t kTopicCount = 5;

// What every process on a fabric may know about another. Lives in shared memory.
struct ProcessSlot {
  // A robust futex that the process's agent thread holds: its thread id while the process lives. The kernel marks it
  // when that thread ends for any reason, so a death shows in one load and needs no system call.
  alignas(kCacheLine) std::atomic<std::uint32_t> incarnation{0};
  std::atomic<std::int32_t> pid{0};
  std::atomic<std::uint64_t> pid_namespace{0};
  // A futex that the agent sleeps on: a bit for each Topic, and one that only asks it to look at its timers.
  alignas(kCacheLine) std::atomic<std::uint32_t> wake_word{0};

  std::array<std::atomic<std::uint32_t>, kObjectNames.size()> live_objects{};

  static bool is_alive(std::uint32_t incarnation) {
    return incarnation != 0 && (incarnation & ~std::uint32_t{FUTEX_TID_MASK}) == 0;
  }
  static constexpr std::uint32_t bit(Topic topic) { return 1U << static_cast<unsigned>(topic); }

  // Any thread of any process.
  void notify(Topic topic) { set_wake_bits(bit(topic)); }
  void wake() { set_wake_bits(1U << kTopicCount); }

  // The agent only. Returns the bits rung since the last call; 0 if `deadline` came first.
  std::uint32_t wait_for_notification(std::chrono::steady_clock::time_point deadline);

 private:
  void set_wake_bits(std::uint32_t bits);
};

// Identifies this process's PID namespace. Process ids mean nothing between two that differ.
std::uint64_t own_pid_namespace();

}  // namespace cqpoll::mock
