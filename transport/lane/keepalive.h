#pragma once

#include <chrono>
#include <cstdint>
#include <utility>

// Time as the data pollers know it. The watchdog ticks them, and they read the clock only to time a ping.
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
    ++ticks_since_ping_;
  }

  // A lane that hears from its peer still pings now and then, to keep the round-trip time fresh.
  bool is_ping_due() const {
    return peer_silence_.ticks() >= kTicksPerPeerTimeout / 4 || ticks_since_ping_ >= kTicksPerPeerTimeout;
  }
  // One tick less than the timeout, because the first tick may come almost a whole interval after the last packet.
  bool has_peer_timed_out() const { return peer_silence_.ticks() >= kTicksPerPeerTimeout - 1; }
  bool have_sends_timed_out() const { return send_stall_.ticks() >= kTicksPerPeerTimeout; }
  bool was_silent_for_a_tick() const { return own_silence_.ticks() > 0; }

  bool awaits_pong() const { return awaits_pong_; }
  // The next ping counts as the keepalive's. Others only ask for a receipt, and are too frequent to be timed.
  void want_timed_ping() { wants_timed_ping_ = true; }
  void on_ping_raised() {
    awaits_pong_ = true;
    is_ping_timed_ = std::exchange(wants_timed_ping_, false);
    if (is_ping_timed_) ticks_since_ping_ = 0;
  }
  bool is_ping_timed() const { return is_ping_timed_; }
  void on_pong() { awaits_pong_ = false; }

  // The lane times one exchange at a time, from when it posts its packet.
  void start_timing() { timed_since_ = Clock::now(); }
  std::chrono::nanoseconds time_taken() const { return Clock::now() - timed_since_; }

 private:
  using Clock = std::chrono::steady_clock;

  Clock::time_point timed_since_;
  unsigned ticks_since_ping_ = 0;
  IdleCounter peer_silence_;
  IdleCounter own_silence_;
  IdleCounter send_stall_;
  bool awaits_pong_ = false;
  bool wants_timed_ping_ = false;
  bool is_ping_timed_ = false;
};

}  // namespace cqpoll::detail
