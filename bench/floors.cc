// What nothing between two cores can beat: one cache line there and back, and one memcpy. Prints one JSON object.
#include <atomic>
#include <cstdio>
#include <cstring>
#include <thread>

#include "runtime/cpus.h"
#include "tools/cqpoll/perf/latencies.h"

namespace {

using Clock = std::chrono::steady_clock;
constexpr std::chrono::milliseconds kLength{50};

struct alignas(128) Line {
  std::atomic<std::uint64_t> count{0};
};

double round_trip_us(const std::vector<int>& cpus) {
  Line ping;
  Line pong;
  const std::jthread other([&](const std::stop_token& stop) {
    cqpoll::detail::pin_this_thread({cpus[0]});
    for (std::uint64_t seen = 0; !stop.stop_requested();) {
      // Release, here and below: a plain store, as in any ring.
      if (ping.count.load() != seen) pong.count.store(++seen, std::memory_order_release);
    }
  });
  cqpoll::tool::Latencies round_trips;
  std::uint64_t sent = 0;
  for (auto now = Clock::now(), end = now + kLength; now < end;) {
    ping.count.store(++sent, std::memory_order_release);
    while (pong.count.load() != sent) {
    }
    const auto before = std::exchange(now, Clock::now());
    round_trips.add(now - before);
  }
  return round_trips.quantile_us(0.5);
}

double copied_bytes_per_s() {
  std::vector<char> from(1 << 20, 'x');
  std::vector<char> to(from.size());
  double bytes = 0;
  const auto start = Clock::now();
  for (; Clock::now() < start + kLength; bytes += static_cast<double>(from.size())) {
    std::memcpy(to.data(), from.data(), from.size());
    asm volatile("" : : "r"(to.data()) : "memory");
  }
  return bytes / std::chrono::duration<double>(Clock::now() - start).count();
}

}  // namespace

int main() try {
  const std::vector<int> cpus = cqpoll::detail::allowed_cpus();
  if (cpus.size() < 2) throw std::runtime_error("it needs two CPUs");
  cqpoll::detail::pin_this_thread({cpus[1]});
  const double round_trip = round_trip_us(cpus);
  std::printf("{\"rtt_p50_us\":%.3f,\"bytes_per_s\":%.0f}\n", round_trip, copied_bytes_per_s());
} catch (const std::exception& error) {
  std::fprintf(stderr, "floors: %s\n", error.what());
  return 1;
}
