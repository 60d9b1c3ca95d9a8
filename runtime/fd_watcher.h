#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <unordered_map>

#include "cqpoll/poller.h"
#include "runtime/system.h"

namespace cqpoll::detail {

// Sockets and timers, as one source in the background poller, so that the pinned ones make no system call for them.
// That poller's alone. When it stops, every callback is destroyed, and with it whatever only that callback kept alive.
class Reactor final : public Source {
 public:
  using Callback = std::function<void()>;

  Reactor();

  // Level-triggered; a call may be spurious. Watching again replaces the earlier watch. Throws Error.
  void watch(int fd, std::uint32_t events, Callback on_ready);
  void unwatch(int fd) noexcept;
  void call_after(std::chrono::nanoseconds delay, Callback callback);

  std::size_t drain(std::size_t budget) noexcept override;
  int descriptor() const noexcept override { return epoll_.get(); }
  void on_stop() noexcept override;

 private:
  void run_timers();
  void set_alarm();

  const UniqueFd epoll_;
  const UniqueFd alarm_;
  std::unordered_map<int, Callback> watches_;
  std::multimap<std::chrono::steady_clock::time_point, Callback> timers_;
};

}  // namespace cqpoll::detail
