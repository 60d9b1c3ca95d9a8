#pragma once

#include <boost/intrusive/list.hpp>
#include <vector>

#include "runtime/system.h"
#include "transport/backend_api/link.h"

namespace cqpoll::detail {

// On TCP a packet follows its length. The two together are a record.
inline constexpr std::size_t kMaxRecordBytes = 64 * 1024;

// The sockets of one data poller's TCP links. The background poller makes it, and then only the data poller calls it.
class TcpPoller final : public LinkPoller {
 public:
  // What the poller needs of a link. The link is in the poller's list while it is scheduled.
  class Socket : public boost::intrusive::list_base_hook<> {
   public:
    // Turns the socket's epoll events on or off.
    virtual void set_watched(bool is_watched) noexcept = 0;
    virtual void on_ready(std::uint32_t epoll_events) noexcept = 0;
    // Fills in events, and returns how many. The link schedules itself again if it has more.
    virtual std::size_t report(std::span<LinkEvent> events) noexcept = 0;

   protected:
    ~Socket() = default;
  };

  TcpPoller();

  std::size_t poll(std::span<LinkEvent> events) noexcept override;
  void replenish() noexcept override { reported_blocks_.clear(); }
  void poll_all_queues_next() noexcept override { stop_busy_polling(); }
  int descriptor() const noexcept override { return epoll_.get(); }
  bool arm() noexcept override;
  void consume_events() noexcept override {}
  std::optional<MemoryKey> key_of(const Block& /*block*/) noexcept override { return 0; }
  Scratch take_scratch() override { return {BlockRef(allocate_block(2 * kMaxRecordBytes))}; }

  // The remaining calls are for the links.

  // Calls epoll_ctl(), and stops busy-polling the socket. Returns 0 or an errno.
  int watch(int operation, int fd, std::uint32_t events, Socket& socket) noexcept;
  // A scheduled socket is asked to report() in the next poll().
  void schedule(Socket& socket) { scheduled_.push_back(socket); }
  void unschedule(Socket& socket) noexcept { scheduled_.erase(scheduled_.iterator_to(socket)); }
  // For a block that an event of this poll() points into.
  void keep_until_replenished(BlockRef block) { reported_blocks_.push_back(std::move(block)); }

 private:
  // A socket is busy-polled once epoll has reported that socket alone this many times in a row.
  static constexpr std::uint32_t kBusyPollAfter = 32;

  bool is_busy_polling() const { return times_ready_alone_ == kBusyPollAfter; }
  void stop_busy_polling();
  void ask_epoll();

  const UniqueFd epoll_;
  Socket* last_ready_ = nullptr;  // valid while `times_ready_alone_` is not 0
  std::uint32_t times_ready_alone_ = 0;
  std::uint32_t polls_ = 0;
  boost::intrusive::list<Socket> scheduled_;
  std::vector<BlockRef> reported_blocks_;
};

}  // namespace cqpoll::detail
