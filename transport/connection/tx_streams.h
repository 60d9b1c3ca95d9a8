#pragma once

#include <algorithm>
#include <array>
#include <bitset>
#include <optional>

#include "transport/connection/tx_queue.h"

namespace cqpoll::detail {

// The queues of a connection that uses more than stream 0. They take turns, one packet each. Only the connection's
// poller may call it.
//
// A small message would still wait behind all the packets in flight. So while a stream carries small messages, the
// streams with long queues are paced: between two pongs they send only half of TransportOptions::stream_window.
class TxStreams final : public FrameSource {
 public:
  // `first` is the queue of stream 0, and must outlive the calls.
  TxStreams(TxQueue& first, std::size_t window) : first_(first), paced_packets_per_pong_(window / 2) {}
  // Call it before the first packet. `max_message_size` is the one that both sides allow.
  void open(const LinkLimits& link, std::size_t max_message_size, InPlaceBlocks* in_place);

  TxQueue& queue(unsigned stream) { return stream == 0 ? first_ : others_[stream - 1]; }
  // These three leave out stream 0.
  std::span<TxQueue> others() { return others_; }
  bool are_others_empty() const { return std::ranges::all_of(others_, &TxQueue::empty); }
  std::size_t bytes_of_others() const;
  // Call it after TxQueue::cancel_waiting().
  void on_cancelled();

  // Whether the next packet should have a ping.
  bool wants_pong(bool can_post_frames) const;
  void on_pong() { paced_since_pong_ = 0; }
  // Call it for each tick. Pacing ends a tick or two after the last small message.
  void tick() { were_light_ = std::exchange(are_light_, {}); }

  bool has_frames() const override { return next().has_value(); }
  std::size_t frame_bytes() const override;
  void write_frames(PacketBuilder& builder) override;

 private:
  using Streams = std::bitset<kAllStreams>;

  const TxQueue& queue(unsigned stream) const { return stream == 0 ? first_ : others_[stream - 1]; }
  std::optional<unsigned> next() const;
  bool is_light(unsigned stream) const;
  bool is_paced(unsigned stream) const;
  bool begins_large_message(unsigned stream) const;
  void admit_large_message(unsigned stream);
  void end_large_message(unsigned stream);

  TxQueue& first_;
  std::array<TxQueue, kAllStreams - 1> others_;
  unsigned current_ = 0;  // the stream of the latest packet
  std::size_t packet_bytes_ = 0;

  const std::size_t paced_packets_per_pong_;
  std::size_t paced_since_pong_ = 0;
  Streams are_light_;  // those that have sent a light packet since the latest tick
  Streams were_light_;

  // The peer has room for one message of the largest size. So large messages that overlap count as one: together they
  // stay within that size, until a moment comes when none is under way.
  std::size_t max_message_size_ = 0;
  Streams in_large_message_;
  std::size_t large_bytes_ = 0;
};

}  // namespace cqpoll::detail
