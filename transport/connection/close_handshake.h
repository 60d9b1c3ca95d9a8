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
  void on_end_seen() { outbound_ = Outbound::end_seen; }
  void on_peer_end() { inbound_ = Inbound::ended; }

  bool has_begun() const { return outbound_ != Outbound::open; }
  // Whether each side has received all of the other side's messages.
  bool is_graceful() const { return outbound_ == Outbound::end_seen && inbound_ == Inbound::ended; }

  // Call it for each tick, with any count that grows while the peer takes or sends data. Returns whether the close has
  // made no progress for a whole peer timeout.
  bool has_timed_out(std::uint32_t progress) {
    if (!has_begun()) return false;
    stall_.tick(progress);
    return stall_.ticks() >= kTicksPerPeerTimeout;
  }

 private:
  enum class Outbound : std::uint8_t { open, closing, end_seen };
  enum class Inbound : std::uint8_t { open, ended };

  Outbound outbound_ = Outbound::open;
  Inbound inbound_ = Inbound::open;
  IdleCounter stall_;
};

}  // namespace cqpoll::detail
