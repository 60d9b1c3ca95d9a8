#pragma once

#include <functional>
#include <string>
#include <vector>

#include "tools/cqpoll/perf/settings.h"

namespace cqpoll::tool {

// Serves any number of clients on `settings.listen` until SIGINT or SIGTERM. `on_ready` is told the address and the
// pollers' CPUs. Throws Error.
void serve(const PerfSettings& settings,
           const std::function<void(const std::string&, const std::vector<int>&)>& on_ready);

}  // namespace cqpoll::tool
