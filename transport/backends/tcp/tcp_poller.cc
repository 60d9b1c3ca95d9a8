#include "transport/backends/tcp/tcp_poller.h"

#include <sys/epoll.h>

#include <array>

namespace cqpoll::detail {

TcpPoller::TcpPoller() : epoll_(make_epoll()) { reported_blocks_.reserve(kMaxEvents); }

int TcpPoller::watch(int operation, int fd, std::uint32_t events, Socket& socket) noexcept {
  if (&socket == last_ready_) times_ready_alone_ = 0;
  epoll_event event{events, {&socket}};
  return ::epoll_ctl(epoll_.get(), operation, fd, &event) == 0 ? 0 : errno;
}

bool TcpPoller::arm() noexcept {
  stop_busy_polling();
  return scheduled_.empty();
}

void TcpPoller::stop_busy_polling() {
  if (is_busy_polling()) last_ready_->set_watched(true);
  times_ready_alone_ = 0;
}

void TcpPoller::ask_epoll() {
  std::array<epoll_event, 32> ready;  // NOLINT(cppcoreguidelines-pro-type-member-init): filled by the call
  const int count = ::epoll_wait(epoll_.get(), ready.data(), ready.size(), 0);
  if (count <= 0) return;
  for (const epoll_event& event : std::span(ready).first(static_cast<std::size_t>(count))) {
    static_cast<Socket*>(event.data.ptr)->on_ready(event.events);
  }
  auto* first = static_cast<Socket*>(ready[0].data.ptr);
  if (count != 1 || first != last_ready_ || is_busy_polling()) stop_busy_polling();
  last_ready_ = first;
  const std::uint32_t times = times_ready_alone_ + 1;
  if (times == kBusyPollAfter) last_ready_->set_watched(false);  // this resets the count, so it is stored afterwards
  times_ready_alone_ = times;
}

// While one socket has all the traffic, it is read without asking epoll. That saves a system call here, and a wake-up
// in the sender's system call.
std::size_t TcpPoller::poll(std::span<LinkEvent> events) noexcept {
  constexpr std::uint32_t kAskEpollEvery = 16;  // polls, while one socket is busy-polled
  if (is_busy_polling()) last_ready_->on_ready(EPOLLIN | EPOLLOUT);
  if (!is_busy_polling() || ++polls_ % kAskEpollEvery == 0) ask_epoll();

  // Each socket reports at most once, because reading again would move the bytes that its events point to.
  std::size_t count = 0;
  for (std::size_t left = scheduled_.size(); left > 0 && count < events.size(); --left) {
    Socket& socket = scheduled_.front();
    scheduled_.pop_front();
    count += socket.report(events.subspan(count));
  }
  return count;
}

}  // namespace cqpoll::detail
