// What the soak's processes share, beside the fabric.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>

#include "cqpoll/transport.h"

namespace cqpoll::soak {

inline constexpr std::size_t kPeers = 6;
inline constexpr std::array kBackends{"verbs", "urma", "shm", "tcp"};

struct Seat {
  std::atomic<Backend> backend{};
  std::atomic<std::uint16_t> port{0};
  std::atomic<std::uint64_t> pulse{0};     // stands still if its process hangs
  std::atomic<bool> is_overloaded{false};  // its handler then takes a millisecond for each message
};

struct Board {
  // How many messages the server has taken of a connection, which the client compares with what it was told.
  std::atomic<std::uint64_t>& taken_of(std::uint64_t session) { return taken[session % taken.size()]; }

  std::array<Seat, kPeers> seats{};
  // Odd while overload is the only trouble. A connection that begins and ends within one such time must not fail.
  std::atomic<std::uint64_t> era{0};
  std::atomic<std::uint64_t> sessions{0};
  std::array<std::atomic<std::uint64_t>, 1 << 17> taken{};

  std::array<std::atomic<std::uint64_t>, kBackends.size()> acknowledged{};
  std::atomic<std::uint64_t> bytes{0};
  std::atomic<std::uint64_t> reads{0};
  std::atomic<std::uint64_t> batches{0};
  std::atomic<std::uint64_t> stale_keys{0};
  std::atomic<std::uint64_t> rail_failures{0};
  std::atomic<std::uint64_t> message_failovers{0};
  std::atomic<std::uint64_t> graceful_ends{0};
  std::atomic<std::uint64_t> failed_ends{0};
  std::atomic<std::uint64_t> slow_messages{0};
  std::atomic<std::uint64_t> ends_under_overload_alone{0};
};

inline void check(bool holds, const char* promise, const std::string& detail = "") {
  if (holds) return;
  std::fprintf(stderr, "soak: broken promise: %s %s\n", promise, detail.c_str());
  std::_Exit(1);
}

// Serves and calls the other peers until SIGTERM. `life` counts the processes that have been started.
[[noreturn]] void run_peer(Board& board, std::size_t seat, std::uint64_t life, std::uint64_t seed);

}  // namespace cqpoll::soak
