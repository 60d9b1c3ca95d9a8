// What a sender does only for a connection that uses several streams or has failover.
#include "transport/connection/sender.h"

namespace cqpoll::detail {

static_assert(Connection::kStreams == kUserStreams);

std::error_code Sender::send_on(unsigned stream, Message&& message) {
  if (stream >= kUserStreams) return Errc::invalid_option;
  if (stream == 0) return send(std::move(message));
  if (!poller_.is_current() || !gate_.is_clear_for(message.size())) {
    const std::error_code refusal = refusal_for(message.size(), Limit::applies);
    return refusal ? refusal : send_in_own_task(stream, std::move(message));
  }
  if (gate_.is_quarter_full()) message.shrink_to_fit();
  push(stream, std::move(message));
  return no_error_;
}

void Sender::push(unsigned stream, Message&& message) {
  const std::size_t size = message.size();
  queue_of(stream).push(std::move(message));
  record_.bytes_sent.add(size);
  note_queued();
}

// Until the connection has opened, it is not known whether the peer has streams.
TxQueue& Sender::queue_of(unsigned stream) {
  const bool is_open = is_lane_up_.load();
  if (stream == 0 || (is_open && !has_streams_)) return tx_queue_;
  if (!streams_) {
    streams_ = std::make_unique<TxStreams>(tx_queue_, options_.stream_window);
    if (is_open) choose_frame_source();
  }
  return streams_->queue(stream);
}

void Sender::open_streams(bool are_agreed) {
  has_streams_ = are_agreed;
  if (streams_ && !are_agreed) {
    for (TxQueue& queue : streams_->others()) queue.move_to(tx_queue_);
    streams_.reset();
  }
  if (lane_->config().has_failover) replay_log_ = std::make_unique<ReplayLog>(lane_->config().peer_window);
  choose_frame_source();
}

void Sender::choose_frame_source() noexcept {
  if (lane_ == nullptr) return;
  frames_ = &tx_queue_;
  if (streams_) {
    streams_->open(lane_->limits(), gate_.max_message_size(), in_place_.get());
    lane_->forbid_inline_messages();
    frames_ = streams_.get();
  }
  if (replay_log_) {
    replay_log_->read_from(*frames_);
    frames_ = replay_log_.get();
  }
}

// The ping goes with the next packet, if there is one. A lane that cannot post frames has nothing new to ask about.
void Sender::ask_for_pong() noexcept {
  if (replay_log_ && replay_log_->is_suspended()) return;
  const bool can_post = lane_->can_post_frames();
  const bool is_for_log = replay_log_ && (replay_log_->has_unconfirmed() || (can_post && replay_log_->has_frames()));
  if (is_for_log || (streams_ && streams_->wants_pong(can_post))) lane_->ping();
}

void Sender::on_pong() noexcept {
  if (is_plain() || lane_ == nullptr) return;
  if (streams_) streams_->on_pong();
  if (replay_log_) replay_log_->confirm(lane_->packets_with_frames_confirmed());
  shard_.schedule_transmit(owner_);
}

bool Sender::replace_lane(Lane& lane) noexcept {
  lane_ = &lane;
  if (rma_ && !unless_out_of_memory([this] { rma_->restart_device_chunks(); })) owner_.on_out_of_memory();
  if (replay_log_->largest_packet() + sizeof(PacketHeader) > lane.limits().packet_bytes) {
    owner_.fail(make_error(
        [] { return Error(Errc::device_failure, "a rail has failed, and the next one takes only shorter packets"); }));
  }
  return replay_log_->suspend();
}

void Sender::resume(std::uint32_t packets_received_by_peer) noexcept {
  if (const Violation violation = replay_log_->resume(packets_received_by_peer)) owner_.on_violation(violation);
  shard_.schedule_transmit(owner_);
}

void Sender::set_cost_of_batches(std::size_t cost) noexcept {
  cost_of_batches_ = cost;
  note_queued_bytes();
}

}  // namespace cqpoll::detail
