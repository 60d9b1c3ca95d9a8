#pragma once

#include <sys/uio.h>

#include <string>

#include "runtime/uninherited_fd.h"
#include "transport/backends/tcp/tcp_poller.h"

namespace cqpoll::detail {

// Packets on the socket that carried the handshake, each behind its length.
class TcpLink final : public Link {
 public:
  static constexpr std::size_t kRecordBytes = 64 * 1024;

  TcpLink(std::shared_ptr<TcpQueue> queue, UninheritedFd socket, const TransportOptions& options);

  std::string local_address() const override { return {}; }
  void connect(std::string_view /*peer_address*/, std::uint32_t /*peer_buffer_size*/) override {}
  LinkLimits limits() const override;
  std::shared_ptr<Queue> queue() const override { return queue_; }

  void attach(Endpoint& owner) override;
  void detach() noexcept override;
  std::uint32_t widen_window(std::uint32_t packets) noexcept override { return packets; }
  bool post(std::span<const Packet> packets) noexcept override;
  bool post_inline(const InlinePacket& packet) noexcept override;
  void begin_drain() noexcept override;
  bool is_settled() const noexcept override { return true; }
  Error failure() const override { return failure_; }

  // For the queue.
  void set_watched(bool is_watched) noexcept;
  void on_ready(std::uint32_t epoll_events) noexcept;
  // Returns how many it filled in, and schedules itself again if there are more.
  std::size_t report(std::span<LinkEvent> events) noexcept;

 private:
  using Length = std::uint32_t;
  static constexpr std::uint32_t kMaxInline = 256;

  void schedule();
  void fail(const Error& error);
  bool write(std::span<iovec> pieces) noexcept;
  void write_unsent();
  void read();
  bool has_whole_record();

  const std::shared_ptr<TcpQueue> queue_;
  UninheritedFd socket_;
  const std::uint32_t send_depth_;
  Endpoint* owner_ = nullptr;
  Error failure_;

  BlockRef input_;  // only while it holds bytes that have not been reported
  std::size_t input_start_ = 0;
  std::size_t input_end_ = 0;
  std::size_t unread_at_shut_down_ = 0;

  std::string unsent_;  // what the socket would not take; the send depth bounds it
  std::size_t unsent_start_ = 0;
  std::optional<std::uint32_t> signalled_;  // the last request that wants a `sent` event and has not had it

  bool is_scheduled_ = false;
  bool is_readable_ = false;
  bool input_has_ended_ = false;
  bool failure_is_news_ = false;
  bool is_shut_down_ = false;
};

}  // namespace cqpoll::detail
