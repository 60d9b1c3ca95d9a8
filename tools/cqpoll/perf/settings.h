#pragma once

#include <chrono>
#include <cstddef>
#include <optional>
#include <string>

#include "cqpoll/runtime.h"
#include "cqpoll/transport.h"
#include "tools/cqpoll/perf/workload.h"

namespace cqpoll::tool {

struct PerfSettings {
  BatchWorkload batch_workload() const { return {workload, pieces, static_cast<std::uint32_t>(depth)}; }

  std::string listen;
  std::string connect;
  std::string metrics;
  Workload workload;
  std::uint32_t pieces = 1;  // in a batch
  std::size_t depth = 1;
  std::size_t connections = 1;
  std::size_t idle_connections = 0;
  double rate = 0;  // messages a second, of all connections; 0 is a closed loop
  std::chrono::duration<double> duration{};
  bool json = false;
  RuntimeOptions runtime;
  TransportOptions transport;
};

// One for each size. None if the help was asked for, and has been printed. Throws Error.
std::vector<PerfSettings> parse_perf_settings(int argc, char** argv);

}  // namespace cqpoll::tool
