#pragma once

#include <memory>
#include <string_view>
#include <system_error>
#include <vector>

#include "cqpoll/poller_group.h"

namespace cqpoll {

namespace detail {
class BlockingPool;
class BlockingThreads;
}  // namespace detail

struct RuntimeOptions {
  // The groups' tags must differ. The list may be empty, for a program that drives its own pollers.
  std::vector<PollerGroupOptions> groups{PollerGroupOptions{}};
};

// Poller groups, which are found by their tags, and a background poller. The background poller is unpinned and sleeps
// when idle; it keeps time and watches sockets for the other pollers. Calls that may block run on threads that the
// runtime starts as it needs them. A process may have several runtimes. Every call is safe on any thread.
class Runtime {
 public:
  // Starts every group. Throws Error.
  explicit Runtime(const RuntimeOptions& options = {});
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  ~Runtime();

  // If no group has the empty tag, that tag finds the first group. Throws Error if there is no such group.
  PollerGroup& group(std::string_view tag = {}) const;
  PollerHandle background() const;

  // These call PollerGroup::start() and PollerGroup::stop() on every group.
  void start();
  std::error_code stop() noexcept;

 private:
  friend detail::BlockingPool;

  std::shared_ptr<detail::BlockingThreads> device_threads_;
  std::shared_ptr<detail::BlockingThreads> lookup_threads_;
  std::vector<std::unique_ptr<PollerGroup>> groups_;  // the background group is the last
};

}  // namespace cqpoll
