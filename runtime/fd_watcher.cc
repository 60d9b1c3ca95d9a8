#include "runtime/fd_watcher.h"

#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <span>

#include "runtime/out_of_memory.h"

namespace cqpoll::detail {

FdWatcher::FdWatcher(Callback on_stopped) : epoll_(make_epoll()), on_stopped_(std::move(on_stopped)) {}

void FdWatcher::watch(int fd, std::uint32_t events, Callback on_ready) {
  auto callback = std::make_shared<const Callback>(std::move(on_ready));
  const auto [watched, is_new] = watches_.try_emplace(fd);
  epoll_event event{events, {}};
  event.data.fd = fd;
  if (::epoll_ctl(epoll_.get(), is_new ? EPOLL_CTL_ADD : EPOLL_CTL_MOD, fd, &event) != 0) {
    const int error = errno;
    if (is_new) watches_.erase(watched);
    throw system_failure("cannot watch a socket", error);
  }
  watched->second.swap(callback);
}

void FdWatcher::unwatch(int fd) noexcept {
  if (const auto watched = watches_.extract(fd)) ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr);
}

std::size_t FdWatcher::drain(std::size_t budget) noexcept {
  std::array<epoll_event, 32> events{};
  const int ready = ::epoll_wait(epoll_.get(), events.data(), static_cast<int>(std::min(budget, events.size())), 0);
  const auto count = static_cast<std::size_t>(std::max(ready, 0));
  for (const epoll_event& event : std::span(events).first(count)) {
    const auto watched = watches_.find(event.data.fd);
    if (watched == watches_.end()) continue;
    const std::shared_ptr<const Callback> on_ready = watched->second;  // the callback may end its own watch
    // The descriptor is still ready after a callback that ran out of memory, so the callback is tried again.
    unless_out_of_memory(std::cref(*on_ready));
  }
  return count;
}

// The map is emptied before the callbacks are destroyed, because their destructors may call unwatch().
void FdWatcher::on_stop() noexcept {
  std::exchange(watches_, {});
  unless_out_of_memory(std::cref(on_stopped_));
}

}  // namespace cqpoll::detail
