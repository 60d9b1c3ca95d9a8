// What a sender does on its poller.
#include "transport/connection/sender.h"

#include <new>

namespace cqpoll::detail {

Sender::Sender(LaneOwner& owner, Shard& shard, ConnectionRecord& record, const TransportOptions& options)
    : poller_(shard.poller()),
      owner_(owner),
      shard_(shard),
      record_(record),
      options_(options),
      gate_(options.max_message_size, options.send_queue_bytes) {
  record.watch_queue_of(gate_);
}

std::error_code Sender::send(Message&& message) {
  if (!poller_.is_current() || !gate_.is_clear_for(message.size())) [[unlikely]] {
    return send_via_task(std::move(message), Limit::applies);
  }
  if (message.piece_count() != 1 || !try_copy(MessageBlocks::single_piece(message))) [[unlikely]] {
    return send_via_queue(std::move(message));
  }
  record_.bytes_sent.add(message.size());
  MessageBlocks::clear_single_piece(message);
  return no_error_;
}

// Copies a small message to the open bundle, or to the link if it is the first of the turn.
[[gnu::always_inline]] inline bool Sender::try_copy(const Piece& message) {
  if (tx_queue_.has_room_in_bundle(message.size) && message.size < bundle_limits_.message_below) {
    tx_queue_.add_to_bundle(message);
    return true;
  }
  if (!shard_.may_post_immediately() || !tx_queue_.empty() || lane_ == nullptr || !lane_->can_send_inline(message))
    return false;
  shard_.note_immediate_post(owner_);
  if (!lane_->send_inline(message)) [[unlikely]] {
    owner_.on_link_failure();
  }
  return true;
}

std::error_code Sender::send_via_queue(Message&& message) {
  const std::size_t size = message.size();
  if (!bundle_limits_.takes(message)) {
    if (gate_.is_quarter_full()) message.shrink_to_fit();
    tx_queue_.push(std::move(message));
  } else {
    if (fills_a_packet()) post_early();
    tx_queue_.open_bundle(size, bundle_limits_);
    tx_queue_.add_to_bundle(MessageBlocks::single_piece(message));
    MessageBlocks::clear_single_piece(message);
  }
  record_.bytes_sent.add(size);
  note_queued();
  return no_error_;
}

void Sender::note_queued() {
  has_taken_message_ = true;
  shard_.schedule_transmit(owner_);
  note_queued_bytes();
}

bool Sender::fills_a_packet() const {
  return is_plain() && !tx_queue_.empty() && lane_ != nullptr && lane_->can_post_frames() &&
         tx_queue_.frame_bytes() >= bundle_limits_.largest_block / 4 * 3;
}

// Once small messages fill a packet, nothing is gained by waiting for the end of the turn. The peer can begin on the
// packet, and the bundles' blocks become free while they are still in the CPU's cache.
void Sender::post_early() try {
  if (lane_->post_one_packet(tx_queue_) == Lane::PostResult::link_failed) owner_.on_link_failure();
} catch (const std::bad_alloc&) {
  owner_.on_out_of_memory();
}

// The bytes for a link's own buffers are bundled up to a larger size. The peer has those lines in its cache, and one
// long copy takes them back several times as fast as many short ones.
void Sender::on_lane_up(bool has_streams) {
  if (lane_ == nullptr) return;
  constexpr std::size_t kCopiedTwiceBelow = 8192;
  constexpr std::size_t kLargestBundle = 32 * 1024;
  const LinkLimits& link = lane_->limits();
  bundle_limits_ = {
      link.has_own_buffers ? kCopiedTwiceBelow : PacketBuilder::kCopyBelow,
      std::bit_floor(std::min({std::size_t{link.packet_bytes}, kLargestBundle, gate_.queue_limit() / 16}))};
  if (lane_->config().is_unframed) bundle_limits_ = {};
  in_place_ = lane_->in_place_blocks();
  tx_queue_.lend_from(in_place_.get());
  own_rma_device_ = link.rma_bytes != 0 ? lane_->config().own_device : 0;
  peer_rma_device_ = lane_->config().peer_device;
  open_streams(has_streams);
  is_lane_up_.store(true);
}

std::span<std::byte> Sender::extend(Message& message, std::size_t wanted) {
  const bool may_lend = is_lane_up_.load() && in_place_ && !generation_.is_inherited();
  const std::span<std::byte> bytes = may_lend ? in_place_->extend(message, wanted) : std::span<std::byte>();
  return bytes.empty() ? message.extend(wanted) : bytes;
}

void Sender::limit_message_size(std::size_t peer_limit) {
  gate_.limit_message_size(peer_limit);
  const auto is_above = [peer_limit](const TxQueue& queue) { return queue.has_message_above(peer_limit); };
  if (is_above(tx_queue_) || (streams_ && std::ranges::any_of(streams_->others(), is_above))) fail_for_size();
}

void Sender::fail_for_size() {
  owner_.fail(
      Error(Errc::message_too_large,
            "a message that was sent before the connection opened is above the limit of " + record_.peer_address()));
}

// The queue is emptied before the operations are cancelled, because an operation's callback may send again.
std::size_t Sender::cancel_waiting() {
  take_growing_bundle();
  std::size_t dropped = tx_queue_.cancel_waiting();
  if (streams_) {
    for (TxQueue& queue : streams_->others()) dropped += queue.cancel_waiting();
    streams_->on_cancelled();
  }
  note_queued_bytes();
  if (rma_) dropped += rma_->cancel_waiting();
  shard_.schedule_transmit(owner_);
  return dropped;
}

bool Sender::post_packets() {
  if (growing_bundle_) take_bundle_if_grown();
  if (lane_ == nullptr) return false;  // there was no memory to queue the bundle
  if (!is_plain()) [[unlikely]] {
    ask_for_pong();
  }
  const Lane::PostResult result = lane_->post_packets(*frames_, shard_.next_turn(owner_));
  if (result == Lane::PostResult::no_scratch) shard_.wait_for_scratch(owner_);
  if (result == Lane::PostResult::link_failed) owner_.on_link_failure();
  return result == Lane::PostResult::done;
}

bool Sender::advance_operations() {
  if (!rma_ || lane_->state() != Lane::State::up) return false;
  if (replay_log_ && (replay_log_->is_suspended() || replay_log_->has_packets_to_resend())) return false;
  const std::size_t size_before = tx_queue_.size();
  const Rma::Start result = rma_->advance(*lane_);
  if (result == Rma::Start::link_failed) owner_.on_link_failure();
  if (result == Rma::Start::needs_device) {
    owner_.fail(Error(Errc::needs_device, "a read or write would have to be emulated, which allow_emulation forbids"));
  }
  return result <= Rma::Start::must_wait && tx_queue_.size() != size_before;
}

void Sender::add_operation(const std::shared_ptr<Operation>& operation) {
  if (!rma_) rma_ = std::make_unique<Rma>(gate_, tx_queue_, record_);
  rma_->add(operation);
  shard_.schedule_transmit(owner_);
}

// Only a long queue is freed as soon as it is empty. Growing it again costs little beside the messages that fill it.
void Sender::finish_transmit() {
  constexpr std::size_t kLongQueue = 8192;
  tx_queue_.shrink_above(kLongQueue);
  if (!is_plain()) [[unlikely]] {
    ask_for_pong();
  }
  note_queued_bytes();
  const bool has_waiting = !tx_queue_.empty() || (streams_ && !streams_->are_others_empty());
  if (has_waiting && lane_->note_credit_wait()) record_.credit_waits.add(1);
}

void Sender::shrink_if_idle() {
  constexpr std::size_t kShortQueue = 16;
  idleness_.tick(static_cast<std::uint32_t>(record_.bytes_sent.get()));
  if (streams_) streams_->tick();
  if (idleness_.ticks() == 0) return;
  tx_queue_.shrink_above(kShortQueue);
  for (TxQueue& queue : streams_ ? streams_->others() : std::span<TxQueue>()) queue.shrink_above(kShortQueue);
  release_posted_bundle();
}

// The limit is twice the protocol's, because the queue also holds this side's own requests.
Violation Sender::send_reply(unsigned stream, Message&& reply) {
  TxQueue& queue = queue_of(stream);
  queue.push_operation(std::move(reply));
  return queue.operations() <= 2 * OperationHeader::kMaxOutstanding ? nullptr
                                                                    : "it has too many operations outstanding";
}

void Sender::on_draining() {
  state_ = State::draining;
  gate_.close();
  lane_ = nullptr;
  take_growing_bundle();
}

void Sender::on_closed(std::error_code outcome) {
  state_ = State::closed;
  gate_.close_with(outcome);
  release_posted_bundle();
}

std::shared_ptr<void> Sender::take_buffers(std::shared_ptr<Lane> lane) {
  struct Buffers {
    TxQueue tx_queue;
    std::unique_ptr<TxStreams> streams;
    std::unique_ptr<ReplayLog> replay_log;
    std::unique_ptr<Rma> rma;
    std::shared_ptr<Lane> lane;  // declared last, and so destroyed first
  };
  frames_ = &tx_queue_;
  return std::make_shared<Buffers>(Buffers{std::exchange(tx_queue_, {}), std::move(streams_), std::move(replay_log_),
                                           std::move(rma_), std::move(lane)});
}

}  // namespace cqpoll::detail
