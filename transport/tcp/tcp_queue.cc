#include "transport/tcp/tcp_queue.h"

#include <sys/epoll.h>

#include <algorithm>

#include "transport/tcp/tcp_link.h"

namespace cqpoll::detail {

TcpQueue::TcpQueue() : epoll_(::epoll_create1(EPOLL_CLOEXEC), "epoll_create") {}

void TcpQueue::supply_scratch() { bench.scratch.reset(allocate_block(2 * TcpLink::kRecordBytes)); }

int TcpQueue::watch(int operation, int fd, std::uint32_t events, TcpLink& link) noexcept {
  epoll_event event{events, {&link}};
  return ::epoll_ctl(epoll_.get(), operation, fd, &event) == 0 ? 0 : errno;
}

std::size_t TcpQueue::poll(std::span<LinkEvent> events) noexcept {
  std::array<epoll_event, 32> sockets;  // NOLINT(cppcoreguidelines-pro-type-member-init): filled by the call
  const int ready = ::epoll_wait(epoll_.get(), sockets.data(), sockets.size(), 0);
  for (const epoll_event& socket : std::span(sockets).first(static_cast<std::size_t>(std::max(ready, 0)))) {
    static_cast<TcpLink*>(socket.data.ptr)->on_ready(socket.events);
  }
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
