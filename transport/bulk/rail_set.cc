// The lives of a connection's lanes, from their proof to their end, and the notes about them.
#include "transport/bulk/rail_set.h"

#include "runtime/log.h"

namespace cqpoll::detail {
namespace {

using Kind = RailNote::Kind;

LinkMaker::Nics usable_nics(const LinkMaker& link_maker, const Lane::Config& config) {
  const LinkMaker::Nics nics = link_maker.nics_beside(config.own_device);
  return {nics.first, config.has_failover ? nics.named : 0};
}

std::string describe(const RailLane::Identity& lane) {
  return "the rail from " + lane.device + " to " + in_quotes(lane.peer_device);
}

}  // namespace

RailSet::RailSet(Shard& shard, LaneOwner& connection, Observer& observer, LinkMaker& link_maker,
                 const TransportOptions& options, const std::shared_ptr<Lane>& first_lane)
    : shard_(shard),
      connection_(connection),
      observer_(observer),
      link_maker_(link_maker),
      options_(options),
      config_(first_lane->config()),
      packet_bytes_(first_lane->limits().packet_bytes),
      nics_(usable_nics(link_maker, config_)),
      max_rails_(config_.has_failover ? options.max_rails : 1),
      search_(nics_.first, nics_.named) {
  RailLane::Observer& self = *this;
  message_lane_ = lanes_
                      .emplace_back(std::make_shared<RailLane>(shard, connection, self, first_lane,
                                                               RailLane::Identity{.is_for_messages = true}))
                      .get();
  message_lane_->carry_messages();
  shard.add(*message_lane_);
  shard.add_checked(*this);
}

void RailSet::send(RailNote note) {
  note.fixed.number = notes_confirmed_ + static_cast<std::uint32_t>(notes_.size());
  notes_.push_back(note.encode());
  send_oldest_note();
}

void RailSet::send_oldest_note() noexcept {
  if (notes_.empty()) return;
  for (const auto& lane : lanes_) {
    if (lane->is_up()) lane->send_note(notes_confirmed_, notes_.front());
  }
}

void RailSet::on_message_pong() noexcept {
  if (!is_closed_) message_lane_->on_pong();
}

void RailSet::on_pong(RailLane& lane, std::optional<std::uint32_t> note) noexcept {
  if (note == notes_confirmed_) {
    notes_.pop_front();
    ++notes_confirmed_;
  }
  send_oldest_note();
  if (!lane.slices().empty()) on_slices_acknowledged();
}

// Each note comes once on each lane, and only its first arrival counts.
Violation RailSet::on_note(std::string_view bytes) {
  constexpr std::size_t kMostUnconfirmed = 1024;
  const std::optional<RailNote> note = RailNote::parse(bytes);
  if (!note) return "a note has the wrong length";
  if (!is_at_or_before(note->fixed.number, notes_received_)) return "a note is out of sequence";
  if (is_closed_ || note->fixed.number != notes_received_) return nullptr;
  if (notes_.size() > kMostUnconfirmed) return "it sends notes, and confirms none";
  ++notes_received_;
  return take_note(*note);
}

Violation RailSet::take_note(const RailNote& note) {
  const Kind kind = note.fixed.kind;
  if (kind == Kind::destroyed) return on_peer_destroyed(note);
  if (!is_client()) return kind == Kind::offer ? on_offer(note) : "a note is of a kind that no client sends";
  if (kind == Kind::answer || kind == Kind::refusal) return on_answer(note);
  if (kind == Kind::want_rails) {
    want_rails();
  } else if (kind != Kind::lost || !config_.has_failover) {
    return "a note is of a kind that was not agreed";
  } else if (note.fixed.lane == message_lane_->identity().number) {
    give_up(*message_lane_, Error(Errc::peer_lost, "the peer has given it up"));
  }
  return nullptr;
}

// The lane may be one that this side has not started, because it is still connecting its link or could not.
Violation RailSet::on_peer_destroyed(const RailNote& note) {
  RailLane* lane = find(note.fixed.lane);
  if (lane == nullptr) {
    if (attempt_ && attempt_->number == note.fixed.lane) attempt_->has_peer_destroyed = true;
    return nullptr;
  }
  if (lane == message_lane_ && !config_.has_failover) return "it has ended the only lane for messages";
  RailLane::Ending& ending = lane->ending();
  ending.peer_count = note.fixed.count;
  ending.is_rail_healthy = ending.is_rail_healthy || note.has(RailNote::is_rail_healthy);
  if (lane->state() < State::draining) {
    give_up(*lane, Error(Errc::peer_lost, "the peer has given it up"));
  } else {
    forget_if_gone(*lane);
  }
  return nullptr;
}

RailLane* RailSet::find(std::uint32_t number) const {
  const auto found = std::ranges::find(lanes_, number, [](const auto& lane) { return lane->identity().number; });
  return found != lanes_.end() ? found->get() : nullptr;
}

std::vector<Rail> RailSet::rails_up() const {
  std::vector<Rail> rails;
  for (const auto& lane : lanes_) {
    if (lane->state() == State::carries_slices) rails.push_back(lane->identity().rail);
  }
  return rails;
}

// A rail that stood in for one that has now come back is no longer needed.
void RailSet::on_proved(RailLane& lane) {
  const RailLane::Identity& identity = lane.identity();
  attempt_.reset();
  if (identity.is_for_messages) {
    move_messages_to(lane);
  } else {
    lane.carry_slices(records_.record_of(identity.rail, identity.device, identity.peer_device));
  }
  for (const auto& each : lanes_) {
    if (!is_client() || each->state() != State::carries_slices ||
        !RailSearch::is_surplus(each->identity().rail, rails_up()))
      continue;
    each->ending().is_rail_healthy = true;
    end_lane(*each);
  }
  shard_.schedule_transmit(connection_);
  continue_search();
  send_oldest_note();
}

void RailSet::move_messages_to(RailLane& lane) {
  constexpr unsigned kShortLife = 2 * kChecksPerRailTimeout;
  RailLane& earlier = *std::exchange(message_lane_, &lane);
  short_lived_message_lanes_ = earlier.age() < kShortLife ? short_lived_message_lanes_ + 1 : 0;
  is_message_lane_lost_ = has_message_lane_failed_ = false;
  failed_for_messages_.reset();
  lane.carry_messages();
  earlier.ending().was_sending_frames = observer_.on_message_lane_replaced(lane.lane());
  if (is_closed_) return;
  end_lane(earlier);
  records_.message_failovers.add(1);
  const Error& cause = earlier.ending().cause;
  observer_.report("the messages have moved to " + describe(lane.identity()) +
                   ", because their lane has failed: " + (cause ? cause.what() : "the peer has given it up"));
}

void RailSet::on_failure(RailLane& lane, const Error& cause) noexcept {
  run([&] { give_up(lane, cause); });
}

bool RailSet::on_message_lane_failure() noexcept {
  if (is_closed_ || !config_.has_failover || message_lane_->lane()->denied_request()) return false;
  has_message_lane_failed_ = true;
  if (!can_replace_message_lane()) return false;
  const Error failure = message_lane_->lane()->failure();
  run([&] { give_up(*message_lane_, failure ? failure : Error(Errc::device_failure, "its link has failed")); });
  return true;
}

// If one lane after another fails at once, the cause is in what they are given to send.
bool RailSet::can_replace_message_lane() const {
  constexpr unsigned kMostShortLived = 8;
  const auto may_carry_notes = [](const auto& lane) { return lane->state() <= State::carries_slices; };
  return short_lived_message_lanes_ < kMostShortLived && std::ranges::any_of(lanes_, may_carry_notes);
}

// The lane of the messages stays in place until another has been proved, so the connection always has one.
void RailSet::give_up(RailLane& lane, const Error& cause) {
  if (!lane.ending().cause) lane.ending().cause = cause;
  const RailLane::Identity& identity = lane.identity();
  if (&lane == message_lane_) {
    if (std::exchange(is_message_lane_lost_, true)) return;
    if (!is_client()) send({{.kind = Kind::lost, .lane = identity.number}});
    RailLane* probing = attempt_ && !attempt_->is_for_messages ? find(attempt_->number) : nullptr;
    if (probing != nullptr) {
      end_lane(*probing);
      attempt_.reset();
    }
  } else if (lane.state() == State::probing) {
    end_lane(lane);
    if (is_client()) on_attempt_failed(only(identity.rail.peer));
  } else {
    end_lane(lane);
    if (is_client() && cause.code() == Errc::timed_out) search_.on_rail_silent(identity.rail);
    if (is_client() && cause.code() != Errc::timed_out) search_.on_lane_failed(identity.rail);
  }
  if (has_message_lane_failed_ && !can_replace_message_lane()) observer_.on_last_lane_failed();
  continue_search();
}

void RailSet::end_lane(RailLane& lane) noexcept {
  lane.end(std::chrono::ceil<std::chrono::milliseconds>(kChecksPerRailTimeout * check_interval_of(options_)));
}

void RailSet::on_destroyed(RailLane& lane) noexcept {
  collect_slices_of(lane);
  shard_.schedule_transmit(connection_);
  run([&] {
    const std::uint8_t flags = lane.ending().is_rail_healthy ? RailNote::is_rail_healthy : 0;
    if (!is_closed_)
      send({{.kind = Kind::destroyed,
             .flags = flags,
             .lane = lane.identity().number,
             .count = lane.lane()->packets_with_frames_received()}});
    forget_if_gone(lane);
  });
}

void RailSet::forget_if_gone(RailLane& lane) {
  if (lane.state() != State::destroyed || (!lane.ending().peer_count && !is_closed_)) return;
  const auto place = std::ranges::find(lanes_, &lane, [](const auto& each) { return each.get(); });
  if (place == lanes_.end()) return;
  const std::shared_ptr<RailLane> kept = std::move(*place);
  lanes_.erase(place);
  collect_slices_of(lane);
  shard_.schedule_transmit(connection_);
  const RailLane::Ending& ending = lane.ending();
  if (is_closed_) {
    if (is_empty()) observer_.on_rails_gone();
    return;
  }
  if (ending.was_sending_frames) observer_.on_earlier_lane_gone(ending.peer_count.value_or(0));
  if (lane.record() == nullptr || ending.is_rail_healthy) return;
  if (const std::shared_ptr<BatchRun> batch = ending.oldest_batch.lock()) batch->on_lane_lost(ending.cause);
  records_.rail_failures.add(1);
  observer_.report(describe(lane.identity()) + " has failed: " + ending.cause.what());
}

void RailSet::close() noexcept {
  if (std::exchange(is_closed_, true)) return;
  Checked::unlink();
  attempt_.reset();
  message_lane_->leave();
  for (const auto& lane : lanes_) {
    if (lane->state() < State::draining) end_lane(*lane);
    collect_slices_of(*lane);
  }
  std::erase_if(lanes_, [](const auto& lane) { return lane->state() == State::destroyed; });
}

bool RailSet::has_earlier_message_lane() const {
  return std::ranges::any_of(lanes_, [](const auto& lane) { return lane->ending().was_sending_frames; });
}

}  // namespace cqpoll::detail
