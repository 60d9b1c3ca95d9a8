#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cqpoll/worker.h"
#include "tools/cqpoll/perf/settings.h"

namespace cqpoll::tool {

// A server in a child process, which ends with this object or with this process.
class LocalServer {
 public:
  // Throws Error with the child's own words if it cannot start.
  explicit LocalServer(PerfSettings settings);

  const std::string& address() const { return address_; }
  const std::vector<int>& cpus() const { return cpus_; }

  // How it died, if it has or is just about to.
  std::optional<std::string> cause_of_death() const;

 private:
  std::optional<Worker> worker_;
  std::string address_;
  std::vector<int> cpus_;
};

}  // namespace cqpoll::tool
