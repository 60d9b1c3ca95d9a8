#include "runtime/fd_watcher.h"

#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <span>

namespace cqpoll::detail {

FdWatcher::FdWatcher(Callback on_stopped)
    : epoll_(::epoll_create1(EPOLL_CLOEXEC), "epoll_create"), on_stopped_(std::move(on_stopped)) {}

void FdWatcher::watch(int fd, std::uint32_t events, Callback on_ready) {
  epoll_event event{events, {}};
  event.data.fd = fd;
  if (::epoll_ctl(epoll_.get(), watches_.contains(fd) ? EPOLL_CTL_MOD : EPOLL_CTL_ADD, fd, &event) != 0) {
    throw system_failure("cannot watch a socket");
  }
  watches_[fd].swap(on_ready);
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
    const Callback on_ready = watched->second;  // a copy, because the callback may end its own watch
    on_ready();
  }
  return count;
}

// The map is emptied before the callbacks are destroyed, because their destructors may call unwatch().
void FdWatcher::on_stop() noexcept {
  std::exchange(watches_, {});
  on_stopped_();
}

}  // namespace cqpoll::detail
