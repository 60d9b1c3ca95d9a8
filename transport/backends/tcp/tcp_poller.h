#pragma once

#include <deque>
#include <vector>

#include "runtime/system.h"
#include "transport/backend_api/link.h"

namespace cqpoll::detail {

class TcpLink;

// The sockets of one poller's TCP links. Made off the poller, and then that poller's alone.
class TcpQueue final : public Queue {
 public:
  TcpQueue();

  std::size_t poll(std::span<LinkEvent> events) noexcept override;
  void replenish() noexcept override { lent_.clear(); }
  int descriptor() const noexcept override { return epoll_.get(); }
  bool arm() noexcept override;
  void consume_events() noexcept override {}
  std::optional<MemoryKey> key_of(const Block& /*block*/) noexcept override { return 0; }
  void supply_scratch() override;

  // For its links. `operation` and `events` are epoll's. It ends that link's streak. Returns 0 or an errno.
  int watch(int operation, int fd, std::uint32_t events, TcpLink& link) noexcept;
  void schedule(TcpLink& link) { ready_.push_back(&link); }
  void unschedule(TcpLink& link) noexcept { std::erase(ready_, &link); }
  void keep_until_replenished(BlockRef block) { lent_.push_back(std::move(block)); }

 private:
  static constexpr std::uint32_t kLongStreak = 32;

  bool is_reading_unasked() const { return streak_ == kLongStreak; }
  void ask_epoll();
  void end_streak();

  const UniqueFd epoll_;
  TcpLink* lone_talker_ = nullptr;  // alive while it has a streak
  std::uint32_t streak_ = 0;        // how often in a row it alone was ready
  std::uint32_t polls_ = 0;
  std::deque<TcpLink*> ready_;  // those with something to report
  std::vector<BlockRef> lent_;
};

}  // namespace cqpoll::detail
