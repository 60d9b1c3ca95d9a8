// How a connection gets a further lane. The client offers a link, the server answers with its own, and the lane is then
// probed as the first was, with packets of the full size. The client makes one lane at a time.
#include "runtime/process.h"
#include "transport/bulk/rail_set.h"

namespace cqpoll::detail {
namespace {

using Kind = RailNote::Kind;

RailNote note_about(Kind kind, std::uint32_t lane, const LinkMaker::Made& made) {
  return {{.kind = kind, .nic = made.nic, .lane = lane, .device_id = made.device_id},
          made.link->local_address(),
          made.nic_name};
}

// A lane that is ending counts until both sides have destroyed it.
std::size_t most_lanes(std::size_t max_rails) { return 2 * max_rails + 4; }

}  // namespace

// `work` runs on a blocking thread, and may use only constant members. `next` runs on the poller, unless the connection
// has ended by then. If the runtime is stopping, neither runs, and no lane is made any more.
void RailSet::run_blocking(std::function<void()> work, std::function<void(const Error&)> next) {
  const std::shared_ptr<RailSet> self(connection_.shared_from_this(), this);
  shard_.blocking().post([self, work = std::move(work), next = std::move(next)]() mutable {
    Error error;
    try {
      std::exchange(work, nullptr)();
    } catch (const Error& thrown) {
      error = thrown;
    } catch (const std::bad_alloc&) {
      error = out_of_memory();
    }
    const bool had_memory = unless_out_of_memory([&] {
      self->shard_.post_until_stopped([self, next = std::move(next), error] {
        if (!self->is_closed_) self->run([&] { next(error); });
      });
    });
    if (!had_memory) self->has_lost_a_step_.store(true);
  });
}

// Destroying a link is slow, so a poller that drops the result leaves that to a blocking thread.
RailSet::Made RailSet::new_slot_for_link() const {
  auto made = make_guarded<LinkMaker::Made>();
  LinkMaker::Made* const place = made.get();
  return {place, [made = std::move(made), blocking = shard_.blocking()](LinkMaker::Made* /*place*/) mutable {
            if (made->link && PollerHandle::is_any_current()) blocking.destroy(std::move(made));
            made.reset();
          }};
}

void RailSet::connect(Link& link, const std::string& peer_address) const {
  UninheritedFd no_socket;
  link.connect({peer_address, packet_bytes_, no_socket});
}

void RailSet::want_rails() {
  if (std::exchange(wants_rails_, true)) return;
  if (is_client()) {
    continue_search();
  } else if (!config_.has_failover) {
    send({{.kind = Kind::want_rails}});
  }
}

void RailSet::continue_search() {
  if (!is_client() || is_closed_ || attempt_ || !wants_rails_ || lanes_.size() >= most_lanes(max_rails_)) return;
  if (const auto choice = is_message_lane_lost_ ? choose_for_messages() : std::nullopt) {
    if (!has_failed_for_messages_since_check_) offer({++latest_lane_, *choice, true});
    return;
  }
  const auto is_rail = [](const auto& lane) { return lane->state() == State::carries_slices; };
  const auto count = static_cast<std::size_t>(std::ranges::count_if(lanes_, is_rail));
  if (count >= max_rails_) return;
  std::array<Rail, kMaxNics> rails;
  Rail* end = rails.data();
  for (const auto& lane : lanes_) {
    if (is_rail(lane)) *end++ = lane->identity().rail;
  }
  if (const auto choice = search_.next({rails.data(), end})) offer({++latest_lane_, *choice});
}

// The best rail is not stalled, and shares no NIC with the lane that has failed.
std::optional<RailSearch::Choice> RailSet::choose_for_messages() const {
  const Lane::Config& failed = message_lane_->lane()->config();
  const auto rank = [&](const RailLane& each) {
    const Lane::Config& config = each.lane()->config();
    const int shared_nics = int{config.own_device == failed.own_device} + int{config.peer_device == failed.peer_device};
    return std::tuple(each.identity().rail == failed_for_messages_, each.checks_stalled() > 1, shared_nics,
                      each.checks_since_pong());
  };
  const RailLane* best = nullptr;
  for (const auto& lane : lanes_) {
    if (lane->state() == State::carries_slices && (best == nullptr || rank(*lane) < rank(*best))) best = lane.get();
  }
  if (best == nullptr) return std::nullopt;
  return RailSearch::Choice{best->identity().rail.own, only(best->identity().rail.peer)};
}

void RailSet::offer(Attempt attempt) {
  const Made made = new_slot_for_link();
  const LinkMaker::Wanted wanted{config_.own_device, config_.path_number, only(attempt.choice.own)};
  attempt_ = std::move(attempt);
  run_blocking([this, made, wanted] { *made = link_maker_.make_link(wanted, shard_); },
               [this, made](const Error& error) {
                 if (!attempt_) return;
                 if (error) return on_attempt_failed(kAnyNic);
                 RailNote note = note_about(Kind::offer, attempt_->number, *made);
                 note.fixed.flags = attempt_->is_for_messages ? RailNote::for_messages : 0;
                 note.fixed.nics = attempt_->choice.peers;
                 attempt_->offered = made;
                 send(std::move(note));
               });
}

Violation RailSet::on_answer(const RailNote& note) {
  if (!attempt_ || !attempt_->offered || note.fixed.lane != attempt_->number)
    return "it answers an offer that was not made";
  const NicSet peer = only(note.fixed.nic) & attempt_->choice.peers;
  search_.set_peer_nics(note.fixed.nics);
  max_rails_ = std::clamp<std::size_t>(note.fixed.count, 1, max_rails_);
  if (note.fixed.kind == Kind::refusal) {
    on_attempt_failed(peer != 0 ? peer : attempt_->choice.peers);
    return nullptr;
  }
  if (peer == 0) return "it answers with a NIC that was not asked for";
  const Made made = std::move(attempt_->offered);
  run_blocking(
      [this, made, note] { connect(*made->link, note.address); },
      [this, made, note, peer](const Error& error) {
        if (!error && attempt_ && !attempt_->has_peer_destroyed && start_lane(*made, note, attempt_->is_for_messages))
          return;
        send({{.kind = Kind::destroyed, .lane = note.fixed.lane}});
        on_attempt_failed(peer);
      });
  return nullptr;
}

void RailSet::on_attempt_failed(NicSet peers) {
  const std::optional<Attempt> failed = std::exchange(attempt_, std::nullopt);
  if (failed && failed->is_for_messages) {
    failed_for_messages_ = {failed->choice.own, static_cast<NicNumber>(std::countr_zero(failed->choice.peers))};
    has_failed_for_messages_since_check_ = true;
  } else if (failed) {
    search_.rule_out({failed->choice.own, peers});
  }
  continue_search();
}

Violation RailSet::on_offer(const RailNote& note) {
  const bool is_for_messages = note.has(RailNote::for_messages);
  if (is_answering_ || is_at_or_before(note.fixed.lane, latest_lane_)) return "an offer is out of turn";
  if (note.fixed.nic >= kMaxNics || (is_for_messages && !config_.has_failover))
    return "an offer is for a lane that cannot be";
  latest_lane_ = note.fixed.lane;
  const Made made = new_slot_for_link();
  const auto reply = [this, made, note, is_for_messages](const Error& error) {
    is_answering_ = false;
    RailNote answer = error ? RailNote{{.nic = made->nic, .lane = note.fixed.lane}}
                            : note_about(Kind::answer, note.fixed.lane, *made);
    if (error || !start_lane(*made, note, is_for_messages)) answer.fixed.kind = Kind::refusal;
    answer.fixed.nics = nics_.named;
    answer.fixed.count = static_cast<std::uint32_t>(max_rails_);
    send(std::move(answer));
  };
  if (lanes_.size() >= most_lanes(max_rails_)) {
    reply(Error(Errc::refused, "the connection has too many lanes"));
    return nullptr;
  }
  is_answering_ = true;
  const NicSet allowed = note.fixed.nics & (config_.has_failover ? kAnyNic : only(nics_.first));
  run_blocking(
      [this, made, note, allowed] {
        *made = link_maker_.make_link({config_.own_device, config_.path_number, allowed, note}, shard_);
        connect(*made->link, note.address);
      },
      reply);
  return nullptr;
}

// Only for a task, because the shard attaches no lane while it handles events. Returns false if the device refuses.
bool RailSet::start_lane(LinkMaker::Made& made, const RailNote& peer, bool is_for_messages) {
  Lane::Config config = config_;
  config.own_device = made.device_id;
  config.peer_device = peer.fixed.device_id;
  config.has_alternative = false;
  config.pads_probe = is_client();
  RailLane::Identity identity{
      peer.fixed.lane, {made.nic, peer.fixed.nic}, is_for_messages, made.numa_node, made.nic_name, peer.nic_name};
  lanes_.reserve(lanes_.size() + 1);
  RailLane::Observer& self = *this;
  auto lane = std::make_shared<RailLane>(shard_, connection_, self, make_guarded<Lane>(std::move(made.link), config),
                                         std::move(identity));
  try {
    lane->start_probe();
  } catch (const Error&) {
    shard_.blocking().destroy(std::move(lane));
    return false;
  }
  lanes_.push_back(std::move(lane));
  return true;
}

}  // namespace cqpoll::detail
