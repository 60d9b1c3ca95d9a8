#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <unordered_map>

#include "cqpoll/poller.h"
#include "runtime/system.h"

namespace cqpoll::detail {

// Descriptors and their callbacks, as a source of one poller. Each turn makes a system call, so give it the background
// poller. Once the watcher has been added to a poller, only that poller may call it.
class FdWatcher final : public Source {
 public:
  using Callback = std::function<void()>;

  // When the poller stops, the watcher destroys every watch's callback and then calls `on_stopped`. Throws Error.
  explicit FdWatcher(Callback on_stopped);

  // `events` are epoll's, and level-triggered. A call of `on_ready` may be spurious. Watching a descriptor again
  // replaces the earlier watch. Throws Error.
  void watch(int fd, std::uint32_t events, Callback on_ready);
  void unwatch(int fd) noexcept;

  std::size_t drain(std::size_t budget) noexcept override;
  int descriptor() const noexcept override { return epoll_.get(); }
  void on_stop() noexcept override;

 private:
  const UniqueFd epoll_;
  const Callback on_stopped_;
  std::unordered_map<int, std::shared_ptr<const Callback>> watches_;
};

}  // namespace cqpoll::detail
