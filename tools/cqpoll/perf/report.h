#pragma once

#include <cstdint>
#include <string>

#include "tools/cqpoll/perf/latencies.h"
#include "tools/cqpoll/perf/settings.h"

namespace cqpoll::tool {

struct PerfResult {
  std::string backend;  // this and the next list several with commas, if the connections differ
  std::string device;
  std::size_t fallbacks = 0;  // connections that got TCP for want of RDMA
  std::string first_fallback_reason;
  std::size_t rails = 0;  // the most that have carried bytes of one connection
  std::uint64_t rail_failures = 0;
  std::uint64_t emulated = 0;  // batches
  std::uint64_t messages = 0;  // or pieces, that the receiver confirmed
  std::uint64_t errors = 0;    // wrong messages and failed connections
  std::string first_error;
  double seconds = 0;
  bool was_interrupted = false;
  Latencies round_trips;
};

// To standard output, as a table or as JSON.
void print_report(const PerfSettings& settings, const PerfResult& result);

// One line on standard error that is rewritten in place, if that is a terminal. Empty text clears it.
void show_progress(const std::string& text);

}  // namespace cqpoll::tool
