// How an endpoint on a ForeignWire opens and closes, with no help from its peer.
#include "runtime/poller_access.h"
#include "transport/connection/endpoint.h"

namespace cqpoll::detail {

void Endpoint::report_acknowledged_probe() noexcept {
  if (!try_post(context_->background, [channel = channel_] { channel->on_probe_acknowledged(); })) on_out_of_memory();
}

void Endpoint::open_unframed_lane() {
  if (state_ == State::connecting && lane_) lane_->open_unframed();
}

// A peer that sees the hang-up may drop what it has not read yet. So a server leaves it a moment to read the last
// replies, which begins with the first call.
bool Endpoint::has_left_time_to_read() noexcept {
  constexpr std::chrono::milliseconds kTimeToRead{50};
  if (lane_->config().role == Lane::Role::client) return true;
  const auto now = std::chrono::steady_clock::now();
  if (!unframed_->hang_up_at) unframed_->hang_up_at = now + kTimeToRead;
  return now >= *unframed_->hang_up_at;
}

// Returns whether this side may hang up. The peer gives no receipt, so it is enough that its host has every byte.
bool Endpoint::advance_unframed_close() {
  constexpr std::chrono::milliseconds kCheckInterval{10};  // no event says that a socket's bytes have been acknowledged
  if (state_ != State::open || !sender_.has_written_end() || sender_.has_unsent_messages()) return false;
  if (!close_.has_peer_ended() && lane_->confirm_sends()) {
    close_.on_end_seen(false);
    close_.on_peer_end();
  }
  if (close_.has_peer_ended() && has_left_time_to_read()) return true;
  if (!timer_.action) {
    timer_ = shard_.start_timer(kCheckInterval, [this] {
      timer_ = {};
      shard_.schedule_transmit(*this);
    });
  }
  return false;
}

}  // namespace cqpoll::detail
