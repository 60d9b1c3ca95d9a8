#pragma once

#include "tools/cqpoll/perf/report.h"
#include "tools/cqpoll/perf/settings.h"

namespace cqpoll::tool {

// Measures against the server at `settings.connect`, until the time is up, a connection fails, or SIGINT or SIGTERM
// comes. Throws Error if it cannot begin.
PerfResult measure(const PerfSettings& settings);

}  // namespace cqpoll::tool
