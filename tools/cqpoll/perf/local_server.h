#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "tools/cqpoll/perf/settings.h"

namespace cqpoll::tool {

// A server in a child process, which ends with this object or with this process.
class LocalServer {
 public:
  // Forks, so call it before any thread is started. Throws Error with the child's own words if it cannot start.
  explicit LocalServer(PerfSettings settings);
  LocalServer(const LocalServer&) = delete;
  ~LocalServer();

  const std::string& address() const { return address_; }
  const std::vector<int>& cpus() const { return cpus_; }

 private:
  void end() const;

  pid_t pid_ = -1;
  std::string address_;
  std::vector<int> cpus_;
};

}  // namespace cqpoll::tool
