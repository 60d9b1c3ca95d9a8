// What nothing between two cores can beat: one cache line there and back. It takes a few milliseconds, so that
// bench/compare can call it around every run to see how far apart the cores are. Prints one JSON object.
#include <atomic>
#include <cstdio>
#include <thread>

#include "runtime/cpus.h"
#include "tools/cqpoll/perf/latencies.h"

namespace {

using Clock = std::chrono::steady_clock;
constexpr std::chrono::milliseconds kLength{3};
constexpr int kTripsPerReading = 16;  // so that reading the clock adds next to nothing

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
  std::uint64_t sent = 0;
  const auto make_trips = [&] {
    for (int left = kTripsPerReading; left > 0; --left) {
      ping.count.store(++sent, std::memory_order_release);
      while (pong.count.load() != sent) {
      }
    }
  };
  make_trips();  // the other thread has started after this
  cqpoll::tool::Latencies readings;
  for (auto now = Clock::now(), end = now + kLength; now < end;) {
    make_trips();
    const auto before = std::exchange(now, Clock::now());
    readings.add(now - before);
  }
  return readings.quantile_us(0.5) / kTripsPerReading;
}

}  // namespace

int main() try {
  const std::vector<int> cpus = cqpoll::detail::allowed_cpus();
  if (cpus.size() < 2) throw std::runtime_error("it needs two CPUs");
  cqpoll::detail::pin_this_thread({cpus[1]});
  std::printf("{\"rtt_p50_us\":%.3f}\n", round_trip_us(cpus));
} catch (const std::exception& error) {
  std::fprintf(stderr, "floors: %s\n", error.what());
  return 1;
}
