#pragma once

#include <sys/uio.h>

#include <string>

#include "runtime/process.h"
#include "transport/backends/tcp/tcp_poller.h"

namespace cqpoll::detail {

// Sends and receives packets, as records, on the socket that carried the hellos.
class TcpLink final : public Link, TcpPoller::Socket {
 public:
  // The records of an unframed link are bare, so whatever one read returns is a packet.
  enum class Records : std::uint8_t { have_lengths, are_bare };

  TcpLink(std::shared_ptr<TcpPoller> poller, std::size_t sq_size, Records records);

  void connect(const LinkPeer& peer) override;
  LinkLimits limits() const override;
  std::shared_ptr<LinkPoller> poller() const override { return poller_; }

  void attach(void* context) override;
  void detach() noexcept override;
  std::uint32_t add_receives(std::uint32_t packets) noexcept override { return packets; }
  void hold_input(bool is_held) noexcept override;
  bool post(std::span<const Packet> packets) noexcept override;
  bool post_inline(const InlinePacket& packet) noexcept override;
  bool has_unacknowledged_bytes() const noexcept override;
  void begin_drain() noexcept override;
  bool may_be_destroyed() const noexcept override { return true; }
  Error failure() const override { return failure_; }

 private:
  using Length = std::uint32_t;
  enum class State : std::uint8_t { running, has_unreported_failure, draining };
  enum class Input : std::uint8_t { idle, readable, ended };

  static constexpr std::uint32_t kMaxInline = 256;

  void set_watched(bool is_watched) noexcept override;
  void on_ready(std::uint32_t epoll_events) noexcept override;
  std::size_t report(std::span<LinkEvent> events) noexcept override;

  void schedule();
  void fail(const Error& error);
  void end_input(const Error& error);
  bool write(std::span<iovec> pieces) noexcept;
  void write_unsent();
  bool wants_to_read();
  void read();
  bool has_whole_record();
  LinkEvent take_record();

  const std::shared_ptr<TcpPoller> poller_;
  const std::uint32_t send_depth_;
  const Records records_;
  UninheritedFd socket_;
  void* context_ = nullptr;
  Error failure_;
  State state_ = State::running;
  bool is_scheduled_ = false;

  Input input_state_ = Input::idle;
  bool is_input_held_ = false;
  BlockRef input_;  // held only while it has bytes that have not been reported
  std::size_t input_start_ = 0;
  std::size_t input_end_ = 0;
  std::size_t left_to_drain_ = 0;  // bytes that were in the socket when the drain began, and are still there

  std::string unsent_;  // bytes that the socket would not take; the send depth bounds them
  std::size_t unsent_start_ = 0;
  std::optional<std::uint32_t> signalled_;  // the last request that wants a `sent` event and has not had it
};

}  // namespace cqpoll::detail
