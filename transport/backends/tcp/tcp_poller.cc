#include "transport/backends/tcp/tcp_poller.h"

#include <sys/epoll.h>

#include <algorithm>

#include "transport/backends/tcp/tcp_link.h"

namespace cqpoll::detail {

TcpQueue::TcpQueue() : epoll_(::epoll_create1(EPOLL_CLOEXEC), "epoll_create") {}

void TcpQueue::supply_scratch() { bench.scratch.reset(allocate_block(2 * TcpLink::kRecordBytes)); }

int TcpQueue::watch(int operation, int fd, std::uint32_t events, TcpLink& link) noexcept {
  if (&link == lone_talker_) streak_ = 0;
  epoll_event event{events, {&link}};
  return ::epoll_ctl(epoll_.get(), operation, fd, &event) == 0 ? 0 : errno;
}

bool TcpQueue::arm() noexcept {
  end_streak();
  return ready_.empty();
}

void TcpQueue::end_streak() {
  if (is_reading_unasked()) lone_talker_->set_watched(true);
  streak_ = 0;
}

void TcpQueue::ask_epoll() {
  std::array<epoll_event, 32> sockets;  // NOLINT(cppcoreguidelines-pro-type-member-init): filled by the call
  const int ready = ::epoll_wait(epoll_.get(), sockets.data(), sockets.size(), 0);
  if (ready <= 0) return;
  for (const epoll_event& socket : std::span(sockets).first(static_cast<std::size_t>(ready))) {
    static_cast<TcpLink*>(socket.data.ptr)->on_ready(socket.events);
  }
  auto* first = static_cast<TcpLink*>(sockets[0].data.ptr);
  if (ready != 1 || first != lone_talker_ || is_reading_unasked()) end_streak();
  lone_talker_ = first;
  const std::uint32_t streak = streak_ + 1;
  if (streak == kLongStreak) lone_talker_->set_watched(false);
  streak_ = streak;
}

// While one link has all the traffic, it is read without asking, which saves a system call here and a wake-up in the
// sender's.
std::size_t TcpQueue::poll(std::span<LinkEvent> events) noexcept {
  if (is_reading_unasked()) lone_talker_->on_ready(EPOLLIN | EPOLLOUT);
  if (!is_reading_unasked() || ++polls_ % 16 == 0) ask_epoll();
  // Each link at most once, as reading again would move the bytes that its events point to.
  std::size_t count = 0;
  for (std::size_t left = ready_.size(); left > 0 && count < events.size(); --left) {
    TcpLink* link = ready_.front();
    ready_.pop_front();
    count += link->report(events.subspan(count));
  }
  if (count == 0) replenish();
  return count;
}

}  // namespace cqpoll::detail
