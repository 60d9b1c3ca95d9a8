#include <sys/resource.h>

#include <algorithm>
#include <iostream>

#include "runtime/cpus.h"
#include "tools/cqpoll/commands.h"
#include "tools/cqpoll/perf/client.h"
#include "tools/cqpoll/perf/local_server.h"
#include "tools/cqpoll/perf/server.h"

namespace cqpoll::tool {
namespace {

void raise_descriptor_limit() {
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

// The server takes a given list of CPUs from its end. Where the two sides have to share, spinning pollers take turns.
PerfSettings for_local_server(PerfSettings& client) {
  PollerGroupOptions& group = client.runtime.groups.front();
  const std::size_t cpus = group.cpus.empty() ? detail::allowed_cpus().size() : group.cpus.size();
  group.yield = group.yield || cpus < 2 * group.pollers;
  PerfSettings server = client;
  server.metrics.clear();
  std::vector<int>& listed = server.runtime.groups.front().cpus;
  std::reverse(listed.begin(), listed.end());
  return server;
}

// Narrows this process's CPUs, among which its pollers will choose.
void keep_off(const std::vector<int>& taken, const PollerGroupOptions& group) {
  std::vector<int> others = detail::allowed_cpus();
  for (const int cpu : taken) std::erase(others, cpu);
  if (group.cpus.empty() && others.size() >= group.pollers) detail::confine_process(others);
}

}  // namespace

int run_perf(int argc, char** argv) {
  std::vector<PerfSettings> runs = parse_perf_settings(argc, argv);
  if (runs.empty()) return 0;
  PerfSettings* settings = &runs.front();
  raise_descriptor_limit();

  if (!settings->listen.empty()) {
    serve(*settings,
          [](const std::string& address, const std::vector<int>&) { std::cerr << "listening on " + address + "\n"; });
    return 0;
  }
  std::optional<LocalServer> server;
  if (settings->connect.empty()) {
    settings->connect = server.emplace(for_local_server(*settings)).address();
    keep_off(server->cpus(), settings->runtime.groups.front());
  }
  try {
    for (PerfSettings& run : runs) {
      run.connect = settings->connect;
      run.runtime = settings->runtime;
      const PerfResult result = measure(run);
      print_report(run, result);
      std::fflush(stdout);
      if (result.errors != 0) throw std::runtime_error(result.first_error);
      if (result.was_interrupted) break;
    }
  } catch (const std::runtime_error&) {
    if (const auto death = server ? server->cause_of_death() : std::nullopt)
      throw std::runtime_error("the server died: " + *death);
    throw;
  }
  return 0;
}

}  // namespace cqpoll::tool
