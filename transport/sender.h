#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "cqpoll/message.h"
#include "transport/backend.h"
#include "transport/hello.h"
#include "transport/ring.h"

namespace cqpoll::detail {

// Where one poller puts packets together. Headers and small payloads are written to the scratch block.
struct Workbench {
  std::array<Packet, Packet::kMaxBatch> packets{};
  BlockRef scratch;
  std::size_t scratch_used = 0;
};

// The sending half of a connection: it cuts and packs queued messages into packets, as far as the peer's credits and
// the send queue allow, and keeps their blocks until the device is done with them. The poller's alone.
class Sender {
 public:
  // What a message counts against the send queue's limit, so that empty ones fill it too.
  static std::size_t cost_of(const Message& message) { return message.size() + sizeof(Message); }

  // Nothing is sent before this.
  void start(const TransportOptions& options, const Hello& peer, LinkLimits limits);

  void push(Message&& message) {
    backlog_bytes_ += cost_of(message);
    backlog_.push(std::move(message));
  }
  // End-of-stream goes after what is queued. Nothing may be pushed afterwards.
  void end() { end_ = end_ == End::not_asked ? End::queued : end_; }
  // A packet goes out even if there is nothing to say.
  void greet() { must_speak_ = true; }

  // The peer has sent a packet with frames. Returns false if it had no credit for that.
  bool owe_credit() { return ++credits_owed_ <= own_window_; }
  // Returns false if that is more than the peer's window.
  bool add_credits(std::uint32_t credits) { return (credits_ += credits) <= peer_window_; }
  void on_sent(std::uint32_t packet_number);

  bool has_packet_ready() const {
    if (packets_posted_ - packets_sent_ >= queue_depth_) return false;
    return (credits_ != 0 && has_frames()) || credits_owed_ >= grant_threshold_ || must_speak_;
  }
  // Valid until the next call on this workbench. Throws std::bad_alloc.
  std::span<const Packet> make_packets(Workbench& bench);

  std::size_t backlog_bytes() const { return backlog_bytes_; }
  std::uint32_t packets_sent() const { return packets_sent_; }
  bool has_posted_end() const { return end_ >= End::posted; }
  bool has_delivered_end() const { return end_ == End::delivered; }

 private:
  class Builder;
  enum class End : std::uint8_t { not_asked, queued, posted, delivered };

  struct Held {
    std::uint32_t packet_number;
    BlockRef block;
  };

  bool has_frames() const { return !backlog_.empty() || end_ == End::queued; }
  void make_packet(Workbench& bench, Packet& packet);
  void add_frames(Builder& builder);
  bool add_frame_of(const Message& message, Builder& builder);

  std::uint32_t queue_depth_ = 0;
  std::uint32_t signal_interval_ = 1;
  std::uint32_t packet_bytes_ = 0;
  std::uint32_t peer_window_ = 0;
  std::uint32_t own_window_ = 0;
  std::uint32_t grant_threshold_ = 1;
  LinkLimits limits_;

  Ring<Message> backlog_;
  std::size_t backlog_bytes_ = 0;
  std::size_t next_piece_ = 0;  // how far the oldest message has gone out
  std::size_t piece_offset_ = 0;
  End end_ = End::not_asked;
  bool must_speak_ = false;

  std::uint32_t credits_ = 0;
  std::uint32_t credits_owed_ = 0;
  std::uint32_t packets_posted_ = 0;
  std::uint32_t packets_sent_ = 0;
  std::uint32_t unsignalled_ = 0;
  bool holds_unsignalled_ = false;
  std::uint32_t end_packet_ = 0;
  Ring<Held> held_;
};

}  // namespace cqpoll::detail
