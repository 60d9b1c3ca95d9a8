#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <string_view>

#include "cqpoll/method_stats.h"
#include "transport/adapters/protobuf/status.h"

namespace cqpoll::detail {

// The counts behind one MethodStats. Any thread may call.
class MethodCounters {
 public:
  void count_refusal(Status status) { ++own_stripe().errors[static_cast<std::size_t>(status)]; }
  // For a call whose handler has run.
  void count_call(Status status, std::chrono::nanoseconds latency);
  MethodStats read(std::string_view method) const;

 private:
  // Threads take the stripes in turn, so that few of them share a cache line.
  struct alignas(128) Stripe {
    std::atomic<std::int64_t> total_latency_ns{0};
    std::array<std::atomic<std::uint64_t>, std::tuple_size_v<decltype(MethodStats::latencies)>> latencies{};
    std::array<std::atomic<std::uint64_t>, kStatuses> errors{};
  };

  Stripe& own_stripe();

  std::array<Stripe, 16> stripes_;
};

}  // namespace cqpoll::detail
