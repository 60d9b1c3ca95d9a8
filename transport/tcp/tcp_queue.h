#pragma once

#include <deque>
#include <vector>

#include "runtime/system.h"
#include "transport/backend.h"

namespace cqpoll::detail {

class TcpLink;

// The sockets of one poller's TCP links. Made off the poller, and then that poller's alone.
class TcpQueue final : public Queue {
 public:
  TcpQueue();

  std::size_t poll(std::span<LinkEvent> events) noexcept override;
  void replenish() noexcept override { lent_.clear(); }
  int descriptor() const noexcept override { return epoll_.get(); }
  bool arm() noexcept override { return ready_.empty(); }
  void consume_events() noexcept override {}
  std::optional<MemoryKey> key_of(const Block& /*block*/) noexcept override { return 0; }
  void supply_scratch() override;

  // For its links. `operation` and `events` are epoll's. Returns 0 or an errno.
  int watch(int operation, int fd, std::uint32_t events, TcpLink& link) noexcept;
  void schedule(TcpLink& link) { ready_.push_back(&link); }
  void unschedule(TcpLink& link) noexcept { std::erase(ready_, &link); }
  void keep_until_replenished(BlockRef block) { lent_.push_back(std::move(block)); }

 private:
  const UniqueFd epoll_;
  std::deque<TcpLink*> ready_;  // those with something to report
  std::vector<BlockRef> lent_;
};

}  // namespace cqpoll::detail
