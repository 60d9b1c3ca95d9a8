#include "transport/bulk/rail_lane.h"

#include "transport/lane/lane_reaper.h"

namespace cqpoll::detail {

RailLane::RailLane(Shard& shard, LaneOwner& connection, Observer& observer, std::shared_ptr<Lane> lane,
                   Identity identity)
    : shard_(shard),
      connection_(connection),
      observer_(observer),
      identity_(std::move(identity)),
      lane_(std::move(lane)),
      slices_(lane_->config().has_failover) {
  note_.reserve(RailNote::kMaxBytes);
}

void RailLane::start_probe() {
  shard_.attach(*lane_, *this, *this);
  shard_.add(*this);
  shard_.schedule_transmit(*this);
}

void RailLane::carry_slices(RailRecords::Record& record) noexcept {
  state_ = State::carries_slices;
  record_ = &record;
  ++record.lanes_up;
}

void RailLane::carry_messages() noexcept { state_ = State::carries_messages; }

bool RailLane::send_ping(const std::string* note) noexcept {
  if (!lane_->ping(note)) return false;
  slices_.on_ping();
  shard_.schedule_transmit(lane_->owner());
  return true;
}

void RailLane::send_note(std::uint32_t number, const std::string& bytes) noexcept {
  if (latest_note_ == number || !send_ping(&note_)) return;
  note_ = bytes;
  latest_note_ = number;
  is_note_unconfirmed_ = true;
}

void RailLane::on_pong() noexcept {
  age_at_pong_ = age_;
  slices_.on_pong();
  observer_.on_pong(*this, std::exchange(is_note_unconfirmed_, false) ? latest_note_ : std::nullopt);
}

// Several chains fit in the send queue, so that the device has work while the next one is posted.
std::size_t RailLane::longest_chain() const {
  return std::clamp<std::size_t>(lane_->limits().send_depth / 4, 1, RmaChain::kMaxRequests);
}

// A lane waits for the slots of a whole chain, unless no completion would come to free them.
bool RailLane::has_room_for(const BatchRun& batch) {
  constexpr std::uint64_t kMostBytes = 8 << 20;
  if (slices_.unacknowledged() == RmaChain::kMaxOutstanding || slices_.unacknowledged_bytes() >= kMostBytes)
    return false;
  const std::size_t wanted = std::min(longest_chain(), batch.pieces_left());
  while (lane_->slots().free_slots() < wanted && lane_->deepen_send_queue()) {
  }
  return lane_->slots().free_slots() >= (slices_.unacknowledged() != 0 ? wanted : 1);
}

// A write is fenced behind reads, so that the request which a device reports as denied is the one with the stale key.
void RailLane::post_slice(BatchRun& batch, const RmaKeys& keys, std::uint64_t max_bytes) {
  slices_.make_room();
  std::array<RmaRequest, RmaChain::kMaxRequests> requests;  // NOLINT(cppcoreguidelines-pro-type-member-init): hot path
  RmaRequest* next = requests.data();
  const SliceLimits limits{std::min<std::size_t>(longest_chain(), lane_->slots().free_slots()), max_bytes,
                           lane_->limits().rma_bytes};
  const Slice slice = batch.take_slice(limits, [&next, local = batch.local_bytes()](const PieceList::Piece& piece) {
    *next++ = {local + piece.local_offset, piece.remote_offset, static_cast<std::uint32_t>(piece.length)};
  });
  RmaChain chain{batch.is_read(),
                 keys.local,
                 keys.remote,
                 {requests.data(), next},
                 !batch.is_read() && slices_.has_unacknowledged_read()};
  const bool is_posted = lane_->post_rma(chain);
  slices_.push(slice, chain.last_number());
  if (!is_posted) on_link_failure();
}

// The lane transmits before its connection posts more slices, so that pings and pongs get their slots.
void RailLane::on_sent(std::uint32_t request_number) noexcept {
  if (lane_->has_packet_ready()) shard_.schedule_transmit(*this);
  const std::size_t before = slices_.unacknowledged();
  slices_.on_sent(request_number);
  has_moved_bytes_ = has_moved_bytes_ || slices_.unacknowledged() != before;
  if (state_ == State::carries_slices) observer_.on_slices_acknowledged();
}

void RailLane::transmit() noexcept try {
  if (!owns_working_lane()) return;
  const Lane::PostResult result = lane_->post_packets(*this);
  if (result == Lane::PostResult::no_scratch) shard_.wait_for_scratch(*this);
  if (result == Lane::PostResult::link_failed) on_link_failure();
} catch (const std::bad_alloc&) {
  on_out_of_memory();
}

void RailLane::check() noexcept {
  ++age_;
  if (!is_up()) return;
  stall_.tick(lane_->slots().completed());
  if (!lane_->slots().awaits_signalled_request()) stall_.reset();
}

void RailLane::tick() {
  if (state_ == State::draining) watch_drain(shard_, *lane_, drain_timer_, drain_patience_);
  if (state_ == State::destroying && is_link_destroyed_.load()) finish();  // there was no memory to say so
  if (state_ != State::carries_slices) return;
  if (lane_->tick() != Lane::Health::good) {
    observer_.on_failure(*this, Error(Errc::timed_out, "it has been silent for the whole peer timeout"));
  } else if (lane_->has_packet_ready()) {
    shard_.schedule_ping(*this);
  }
}

void RailLane::on_link_failure() noexcept {
  if (!owns_working_lane()) return;
  const Error failure = lane_->failure();
  observer_.on_failure(
      *this, failure ? failure : make_error([] { return Error(Errc::device_failure, "its link has failed"); }));
}

void RailLane::end(std::chrono::milliseconds patience) noexcept {
  if (state_ == State::carries_slices) --record_->lanes_up;
  state_ = State::draining;
  drain_patience_ = patience;
  lane_->set_owner(*this);
  lane_->discard_input();
  drain_lane(shard_, *lane_, drain_timer_, patience);
}

void RailLane::leave() noexcept {
  state_ = State::destroyed;
  lane_.reset();
  shard_.remove(*this);
}

// The completion that names the cause, or a stale key, may come after whatever ended the lane, but it comes before the
// drain's end.
void RailLane::blame_batches() noexcept {
  if (const Error failure = lane_->failure()) ending_.cause = failure;
  const std::optional<std::uint32_t> request = lane_->denied_request();
  if (BatchRun* denied = request ? slices_.batch_of(*request) : nullptr) {
    ending_.is_rail_healthy = true;
    denied->fail(make_error([] {
      return Error(Errc::access_denied, "the peer's device refused the batch's key; has the peer revoked that memory?");
    }));
  } else if (BatchRun* oldest = slices_.oldest_unacknowledged()) {
    ending_.oldest_batch = oldest->weak_from_this();
  }
}

void RailLane::on_drained() noexcept {
  drain_timer_ = {};
  blame_batches();
  shard_.detach(*lane_);
  state_ = State::destroying;
  const bool is_posted =
      try_post(shard_.blocking(), [self = std::static_pointer_cast<RailLane>(weak_from_this().lock()), lane = lane_,
                                   shard = shard_.weak_from_this().lock()] {
        self->destroy_link(*lane);
        unless_out_of_memory([&] {
          shard->post_until_stopped([self] {
            if (self->state_ == State::destroying) self->finish();
          });
        });
      });
  if (!is_posted) finish();
}

// Any thread.
void RailLane::destroy_link(Lane& lane) noexcept {
  const std::lock_guard lock(destroying_);
  lane.destroy_link();
  is_link_destroyed_.store(true);
}

void RailLane::finish() noexcept {
  if (!is_link_destroyed_.load()) destroy_link(*lane_);
  state_ = State::destroyed;
  ending_.age_when_destroyed = age_;
  shard_.remove(*this);
  observer_.on_destroyed(*this);
}

// The connection, which comes earlier among the shard's owners, has ended all its lanes by now.
void RailLane::finish_stop() noexcept {
  if (state_ == State::draining) {
    drain_timer_ = {};
    shard_.detach(*lane_);
  }
  finish();
}

void RailLane::on_removed() noexcept {
  if (lane_) shard_.blocking().destroy(std::move(lane_));
}

}  // namespace cqpoll::detail
