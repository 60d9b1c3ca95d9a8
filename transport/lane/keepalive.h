#pragma once

#include <cstdint>

// Time as the data pollers know it. They read no clock; the watchdog ticks them instead.
namespace cqpoll::detail {

inline constexpr int kTicksPerPeerTimeout = 8;

// Counts the ticks for which a counter has not changed.
class IdleCounter {
 public:
  void tick(std::uint32_t value) {
    ticks_ = value == last_value_ ? ticks_ + 1 : 0;
    last_value_ = value;
  }
  void reset() { ticks_ = 0; }
  int ticks() const { return ticks_; }

 private:
  std::uint32_t last_value_ = 0;
  int ticks_ = 0;
};

// Decides when a lane pings its peer, and when the lane gives up on the peer. The ping goes through the link and needs
// an answer from the peer's poller. So it finds a frozen process, whose NIC would go on acknowledging, and a broken
// fabric beside a healthy TCP path.
class Keepalive {
 public:
  struct Totals {
    std::uint32_t packets_received;
    std::uint32_t packets_made;
    std::uint32_t requests_completed;
  };

  // `is_waiting_for_device` says that the device holds blocks for requests which it may retry for ever.
  void tick(const Totals& totals, bool is_waiting_for_device) {
    peer_silence_.tick(totals.packets_received);
    own_silence_.tick(totals.packets_made);
    if (!is_waiting_for_device) send_stall_.reset();
    send_stall_.tick(totals.requests_completed);
  }

  bool is_ping_due() const { return peer_silence_.ticks() >= kTicksPerPeerTimeout / 4; }
  // One tick less than the timeout, because the first tick may come almost a whole interval after the last packet.
  bool has_peer_timed_out() const { return peer_silence_.ticks() >= kTicksPerPeerTimeout - 1; }
  bool have_sends_timed_out() const { return send_stall_.ticks() >= kTicksPerPeerTimeout; }
  bool was_silent_for_a_tick() const { return own_silence_.ticks() > 0; }

  bool awaits_pong() const { return awaits_pong_; }
  void on_ping_raised() { awaits_pong_ = true; }
  void on_pong() { awaits_pong_ = false; }

 private:
  IdleCounter peer_silence_;
  IdleCounter own_silence_;
  IdleCounter send_stall_;
  bool awaits_pong_ = false;
};

}  // namespace cqpoll::detail
