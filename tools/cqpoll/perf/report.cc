#include "tools/cqpoll/perf/report.h"

#include <unistd.h>

#include <boost/json/serialize.hpp>
#include <boost/json/value.hpp>
#include <cinttypes>
#include <cstdio>

namespace cqpoll::tool {
namespace {

const char* mode_of(const PollerGroupOptions& group) {
  if (group.poller.use_polling) return "polling";
  return group.spin_for.count() == 0 ? "event" : "adaptive";
}

}  // namespace

void print_report(const PerfSettings& settings, const PerfResult& result) {
  const char* mode = mode_of(settings.runtime.groups.front());
  const char* pattern = Workload::kPatternNames.at(static_cast<std::size_t>(settings.workload.pattern));
  const bool is_of_batches = settings.workload.is_of_batches();
  const std::uint32_t size = settings.workload.size;
  const double rate = result.seconds > 0 ? static_cast<double>(result.messages) / result.seconds : 0;
  const double p50 = result.round_trips.quantile_us(0.5);
  const double p99 = result.round_trips.quantile_us(0.99);

  const double p999 = result.round_trips.quantile_us(0.999);
  if (settings.json) {
    boost::json::object object{{"backend", result.backend},
                               {"device", result.device},
                               {"fallbacks", result.fallbacks},
                               {"fallback_reason", result.first_fallback_reason},
                               {"mode", mode},
                               {"pattern", pattern},
                               {"size", size},
                               {"depth", settings.depth},
                               {"connections", settings.connections},
                               {"seconds", result.seconds},
                               {"messages", result.messages},
                               {"errors", result.errors},
                               {"rtt_p50_us", p50},
                               {"rtt_p99_us", p99},
                               {"rtt_p999_us", p999},
                               {"rate", settings.rate},
                               {"messages_per_s", rate},
                               {"bytes_per_s", rate * size}};
    if (is_of_batches) {
      object.insert({{"pieces", settings.pieces},
                     {"batches", result.messages / settings.pieces},
                     {"rails", result.rails},
                     {"rail_failures", result.rail_failures},
                     {"emulated", result.emulated}});
    }
    std::puts(boost::json::serialize(object).c_str());
    return;
  }
  std::printf("device       %s (%s), %s mode\n", result.device.c_str(), result.backend.c_str(), mode);
  if (result.fallbacks != 0) {
    std::printf("fallback     %zu of %zu connection(s) fell back to TCP: %s\n", result.fallbacks,
                settings.connections + settings.idle_connections, result.first_fallback_reason.c_str());
  }
  std::printf("workload     %s of %" PRIu32 " B, depth %zu, %zu connection(s)%s\n", pattern, size, settings.depth,
              settings.connections, settings.workload.verify != 0 ? ", every byte checked" : "");
  if (is_of_batches) {
    std::printf("batches      %" PRIu64 " of %" PRIu32 " pieces, %" PRIu64 " emulated; %zu rail(s), %" PRIu64
                " rail failure(s)\n",
                result.messages / settings.pieces, settings.pieces, result.emulated, result.rails,
                result.rail_failures);
  }
  const char* unit = is_of_batches ? "pieces" : "messages";
  std::printf("%-12s %" PRIu64 " in %.2f s\n", unit, result.messages, result.seconds);
  std::printf("errors       %" PRIu64 "\n", result.errors);
  std::printf("round trip   p50 %.2f us, p99 %.2f us, p99.9 %.2f us%s\n", p50, p99, p999,
              settings.rate != 0 ? ", from when each was due" : "");
  std::printf("rate         %.0f %s/s, %.1f MB/s\n", rate, unit, rate * size / 1e6);
}

void show_progress(const std::string& text) {
  static const bool on_terminal = ::isatty(STDERR_FILENO) != 0;
  if (on_terminal) std::fprintf(stderr, "\r%s\033[K", text.c_str());
}

}  // namespace cqpoll::tool
