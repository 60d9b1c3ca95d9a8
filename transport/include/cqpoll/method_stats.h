#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <map>
#include <string>

namespace cqpoll {

// The calls of one method that an RPC server has answered. No figure ever goes down.
struct MethodStats {
  std::string method;  // its full name; "unknown" stands for all the methods that the server does not have
  std::uint64_t calls = 0;
  std::map<std::string, std::uint64_t> errors;  // by cause; docs/monitoring.md lists the causes
  // A histogram of the calls whose handlers ran, by the time from the request's arrival to the reply. Bucket N counts
  // the times up to 2^N microseconds that no earlier bucket has, and the last bucket counts all longer times.
  std::array<std::uint64_t, 26> latencies{};
  std::chrono::nanoseconds total_latency{};
};

}  // namespace cqpoll
