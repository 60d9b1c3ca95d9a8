#include "transport/adapters/protobuf/method_counters.h"

#include <algorithm>
#include <bit>

namespace cqpoll::detail {
namespace {

// In the order of Status. Dashboards depend on these names.
constexpr std::array<const char*, kStatuses> kCauses{
    "ok",          "failed",  "reply_too_large", "replies_unread", "no_such_service", "no_such_method",
    "bad_request", "expired", "connection_full", "out_of_memory",  "overloaded",      "draining",
    "dropped",     "stopping"};

}  // namespace

MethodCounters::Stripe& MethodCounters::own_stripe() {
  static constinit std::atomic<std::size_t> threads_seen{0};
  static constinit thread_local std::size_t thread_number = 0;
  if (thread_number == 0) thread_number = ++threads_seen;
  return stripes_[thread_number % stripes_.size()];
}

void MethodCounters::count_call(Status status, std::chrono::nanoseconds latency) {
  Stripe& stripe = own_stripe();
  const auto whole_us_below = static_cast<std::uint64_t>(std::max<std::int64_t>(latency.count() - 1, 0) / 1000);
  ++stripe.latencies[std::min<std::size_t>(std::bit_width(whole_us_below), stripe.latencies.size() - 1)];
  stripe.total_latency_ns += latency.count();
  if (status != Status::ok) ++stripe.errors[static_cast<std::size_t>(status)];
}

MethodStats MethodCounters::read(std::string_view method) const {
  MethodStats stats{std::string(method)};
  for (const Stripe& stripe : stripes_) {
    for (std::size_t status = 0; status < kStatuses; ++status) {
      const std::uint64_t count = stripe.errors[status].load();
      if (count != 0) stats.errors[kCauses[status]] += count;
      if (is_refusal(static_cast<Status>(status))) stats.calls += count;
    }
    for (std::size_t bucket = 0; bucket < stats.latencies.size(); ++bucket) {
      const std::uint64_t count = stripe.latencies[bucket].load();
      stats.latencies[bucket] += count;
      stats.calls += count;
    }
    stats.total_latency += std::chrono::nanoseconds(stripe.total_latency_ns.load());
  }
  return stats;
}

}  // namespace cqpoll::detail
