#pragma once

#include <cstdint>

#include "transport/lane/keepalive.h"

namespace cqpoll::detail {

// How far a graceful close has come in each direction. It does no I/O. docs/protocol.md has the rules, and
// tests/model/closing.pml checks them. Only the connection's poller may call it.
class CloseHandshake {
 public:
  // This side takes no more messages, and will send its end of stream behind those that it took.
  void begin() {
    if (outbound_ == Outbound::open) outbound_ = Outbound::closing;
  }
  void on_end_seen(bool has_dropped) { outbound_ = has_dropped ? Outbound::dropped : Outbound::end_seen; }
  void on_peer_end() { inbound_ = Inbound::ended; }
  // The peer must then never get `end seen`, which it would take for a receipt.
  void on_message_dropped() { has_dropped_message_ = true; }

  bool has_dropped_message() const { return has_dropped_message_; }
  bool has_peer_ended() const { return inbound_ == Inbound::ended; }
  // Whether the peer has received all of this side's messages.
  bool is_delivered() const { return outbound_ == Outbound::end_seen; }
  // Whether this side has dropped a message, and has nothing left to do for its own.
  bool must_hang_up() const { return has_dropped_message_ && outbound_ > Outbound::closing; }
  bool has_begun() const { return outbound_ != Outbound::open; }
  // Whether each side has received all of the other side's messages.
  bool is_graceful() const { return is_delivered() && has_peer_ended() && !has_dropped_message_; }

  // Call it for each tick, with any count that grows while the peer takes or sends data. Returns whether the close has
  // made no progress for a whole peer timeout. Time in which the peer's frames wait for this side does not count.
  bool has_timed_out(std::uint32_t progress, bool has_backlog) {
    if (!has_begun()) return false;
    stall_.tick(progress);
    if (has_backlog) stall_.reset();
    return stall_.ticks() >= kTicksPerPeerTimeout;
  }

 private:
  enum class Outbound : std::uint8_t { open, closing, end_seen, dropped };
  enum class Inbound : std::uint8_t { open, ended };

  Outbound outbound_ = Outbound::open;
  Inbound inbound_ = Inbound::open;
  bool has_dropped_message_ = false;
  IdleCounter stall_;
};

}  // namespace cqpoll::detail
