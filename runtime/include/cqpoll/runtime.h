#pragma once

#include <memory>
#include <string_view>
#include <system_error>
#include <vector>

#include "cqpoll/poller_group.h"

namespace cqpoll {

struct RuntimeOptions {
  // Their tags must differ. The list may be empty, for a program that drives its own pollers.
  std::vector<PollerGroupOptions> groups{PollerGroupOptions{}};
};

// Poller groups chosen by tag, and one unpinned, sleeping poller for slow work that must stay off them.
// A process may have several runtimes. Every call is safe on any thread.
class Runtime {
 public:
  // Starts every group. Throws Error.
  explicit Runtime(const RuntimeOptions& options = {});
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  ~Runtime();

  // The empty tag also finds the first group. Throws Error if there is no such group.
  PollerGroup& group(std::string_view tag = {}) const;
  PollerHandle background() const;

  // As for each PollerGroup.
  void start();
  std::error_code stop() noexcept;

 private:
  std::vector<std::unique_ptr<PollerGroup>> groups_;  // the background group is the last
};

}  // namespace cqpoll
