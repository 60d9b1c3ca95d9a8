#include "runtime/fd_watcher.h"

#include <sys/epoll.h>
#include <sys/timerfd.h>

#include <algorithm>
#include <array>
#include <span>

namespace cqpoll::detail {

using Clock = std::chrono::steady_clock;

Reactor::Reactor()
    : epoll_(::epoll_create1(EPOLL_CLOEXEC), "epoll_create"),
      alarm_(::timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK), "timerfd_create") {
  watch(alarm_.get(), EPOLLIN, [this] { run_timers(); });
}

void Reactor::watch(int fd, std::uint32_t events, Callback on_ready) {
  epoll_event event{events, {}};
  event.data.fd = fd;
  if (::epoll_ctl(epoll_.get(), watches_.contains(fd) ? EPOLL_CTL_MOD : EPOLL_CTL_ADD, fd, &event) != 0) {
    throw system_failure("cannot watch a socket");
  }
  watches_[fd].swap(on_ready);
}

void Reactor::unwatch(int fd) noexcept {
  if (const auto watched = watches_.extract(fd)) ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr);
}

void Reactor::call_after(std::chrono::nanoseconds delay, Callback callback) {
  const auto timer = timers_.emplace(Clock::now() + delay, std::move(callback));
  if (timer == timers_.begin()) set_alarm();
}

// Setting it also takes back an expiry that has not been read.
void Reactor::set_alarm() {
  const auto due = timers_.empty() ? 0 : std::chrono::nanoseconds(timers_.begin()->first.time_since_epoch()).count();
  const itimerspec setting{{}, {due / 1'000'000'000, due % 1'000'000'000}};
  ::timerfd_settime(alarm_.get(), TFD_TIMER_ABSTIME, &setting, nullptr);
}

void Reactor::run_timers() {
  for (const auto now = Clock::now(); !timers_.empty() && timers_.begin()->first <= now;) {
    timers_.extract(timers_.begin()).mapped()();
  }
  set_alarm();
}

std::size_t Reactor::drain(std::size_t budget) noexcept {
  std::array<epoll_event, 32> events{};
  const int ready = ::epoll_wait(epoll_.get(), events.data(), static_cast<int>(std::min(budget, events.size())), 0);
  const auto count = static_cast<std::size_t>(std::max(ready, 0));
  for (const epoll_event& event : std::span(events).first(count)) {
    const auto watched = watches_.find(event.data.fd);
    if (watched != watches_.end()) Callback(watched->second)();  // a copy, as it may unwatch itself
  }
  return count;
}

void Reactor::on_stop() noexcept {
  std::exchange(watches_, {});
  std::exchange(timers_, {});
}

}  // namespace cqpoll::detail
