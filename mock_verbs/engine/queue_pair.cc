#include "mock_verbs/engine/queue_pair.h"

#include "mock_verbs/engine/errand.h"
#include "mock_verbs/engine/transitions.h"

namespace cqpoll::mock {

QueuePair::QueuePair(Node& node, Context& context, const Parts& parts)
    : context_(context),
      node_(node),
      parts_(parts),
      receives_(parts.shared_receives != nullptr
                    ? *parts.shared_receives
                    : own_receives_.emplace(context, node.receive_queues(), parts.pd, parts.capacity.max_recv_wr,
                                            parts.capacity.max_recv_sge, nullptr)),
      sends_(node, context, parts.pd, parts.type, *parts.send_completions, parts.capacity, parts.signal_all,
             parts.carries_on),
      qpn_(node_.allocate_qp_number()),
      record_(node_.arena().queue_pairs[index_of(qpn_)]),
      entry_{qpn_, receives_, sends_.slots(), *parts.send_completions, *parts.receive_completions, *this, parts.owner} {
  attributes_.cap = parts.capacity;
  record_.errand.buffer = 0;
  node_.queues().add(entry_);
  context_.add_listener(*this);
  node_.agent().serve(Topic::queue_pairs, *this);
}

// Completions that are written already stay in their queues, as the specification allows.
QueuePair::~QueuePair() {
  node_.agent().dismiss(Topic::queue_pairs, *this);
  context_.remove_listener(*this);
  const std::lock_guard lock(lock_);
  reset();
  if (parts_.subject != nullptr) context_.forget(parts_.subject);
  node_.queues().remove(entry_);
  if (!visitor_stalled_) node_.free_qp_number(qpn_);
  if (visitor_stalled_) parts_.receive_completions->settle();  // outlasts a poll that has just found this queue pair
}

void QueuePair::modify(const ibv_qp_attr& change, int mask) {
  const std::lock_guard lock(lock_);
  notice_offence();
  const ibv_qp_attr next = attributes_after(parts_.type, attributes_, change, mask, context_.spec());
  record_.access.store(next.qp_access_flags);
  record_.min_rnr_timer.store(next.min_rnr_timer);
  const bool is_ready = next.qp_state == IBV_QPS_RTR || next.qp_state == IBV_QPS_RTS;
  if (parts_.type == IBV_QPT_UD && is_ready) take_datagrams(next);
  if (next.qp_state != state()) {
    switch (next.qp_state) {
      case IBV_QPS_RESET:
        reset();
        if (dialect() != Dialect::verbs) break;
        // As on ConnectX. Programs that reuse a queue pair count on it.
        parts_.send_completions->drop(qpn_);
        parts_.receive_completions->drop(qpn_);
        break;
      case IBV_QPS_RTR:
        if (parts_.type != IBV_QPT_UD) open_door(next);
        break;
      case IBV_QPS_RTS:
        if (state() == IBV_QPS_SQE) {
          sends_.recover();
        } else {
          sends_.start(qpn_, next);
        }
        break;
      case IBV_QPS_ERR: enter_error(); break;
      default: break;
    }
  }
  attributes_ = next;
}

ibv_qp_attr QueuePair::query() {
  const std::lock_guard lock(lock_);
  notice_offence();
  return attributes_;
}

int QueuePair::post_send(ibv_send_wr* request, ibv_send_wr** refused) {
  const std::lock_guard lock(lock_);
  return post_locked(request, refused);
}

int QueuePair::post_all_or_none(ibv_send_wr* request, ibv_send_wr** refused) {
  const std::lock_guard lock(lock_);
  const int error = sends_.check(request, refused);
  return error != 0 ? error : post_locked(request, refused);
}

int QueuePair::post_locked(ibv_send_wr* request, ibv_send_wr** refused) {
  if (state() < IBV_QPS_RTS) [[unlikely]] {
    *refused = request;
    return context_.is_removed() ? EIO : EINVAL;
  }
  const int error = sends_.post(request, refused);
  if (sends_.has_failed() || sends_.is_waiting()) [[unlikely]] {
    follow_sends();
  }
  return error;
}

std::uint32_t QueuePair::free_send_slots() {
  const std::lock_guard lock(lock_);
  return sends_.slots().free_count();
}

int QueuePair::post_receive(ibv_recv_wr* request, ibv_recv_wr** refused) {
  const std::lock_guard lock(lock_);
  if (state() == IBV_QPS_RESET || !own_receives_) [[unlikely]] {
    *refused = request;
    return context_.is_removed() ? EIO : EINVAL;
  }
  node_.datagrams().collect_for(receives_);
  const int error = receives_.post(request, refused);
  if (state() == IBV_QPS_ERR) flush_receives();
  return error;
}

void QueuePair::attend() {
  const std::lock_guard lock(lock_);
  notice_offence();
  if (record_.errand.state.load() == Errand::State::posted && record_.door.state().is_open()) {
    if (serve_errand(node_, record_.errand, errand_buffer_)) {
      node_.fabric().slot(slot_of(attributes_.dest_qp_num)).ring(Topic::queue_pairs);
    } else {
      node_.agent().wake_at(*this, Clock::now());
    }
  }
  sends_.resume();
  follow_sends();
}

void QueuePair::follow_sends() {
  if (sends_.has_failed() && state() == IBV_QPS_RTS) {
    // Without a reliable connection, the receive queue outlives the send queue's failure.
    attributes_.qp_state = attributes_.cur_qp_state = IBV_QPS_SQE;
    if (parts_.type == IBV_QPT_RC) enter_error();
  }
  if (sends_.is_waiting()) node_.agent().wake_at(*this, sends_.resume_at());
}

void QueuePair::raise(ibv_event_type type) {
  if (parts_.subject != nullptr) context_.raise(type, parts_.subject);
}

void QueuePair::notice_offence() {
  const Offence offence = record_.door.state().offence();
  if (offence == Offence::none) return;
  // A bad receive is reported by its own completion.
  if (offence == Offence::bad_access) raise(IBV_EVENT_QP_ACCESS_ERR);
  if (offence == Offence::bad_request) raise(IBV_EVENT_QP_REQ_ERR);
  enter_error();
}

void QueuePair::break_down() {
  const std::lock_guard lock(lock_);
  if (state() == IBV_QPS_RESET || state() == IBV_QPS_ERR) return;
  raise(IBV_EVENT_QP_FATAL);
  enter_error();
}

void QueuePair::on_device_removed() {
  const std::lock_guard lock(lock_);
  reset();
  attributes_.qp_state = IBV_QPS_RESET;
}

std::optional<std::uint64_t> QueuePair::forget_sends_using(std::uint32_t key) {
  const std::lock_guard lock(lock_);
  const std::optional<std::uint64_t> wr_id = sends_.slots().audit()->forget_users_of(key);
  return state() != IBV_QPS_ERR ? wr_id : std::nullopt;
}

void QueuePair::open_door(const ibv_qp_attr& attributes) {
  const std::uint32_t peer_slot = slot_of(attributes.dest_qp_num);
  const std::uint32_t peer_life = node_.fabric().slot(peer_slot).life.load();
  if (!ProcessSlot::is_alive(peer_life)) return;  // nobody will ever knock
  lane_ = parts_.receive_completions->open_lane(peer_slot, peer_life);
  node_.agent().watch(peer_slot, peer_life);
  record_.peer_life.store(peer_life);
  record_.listing = {.type = parts_.type,
                     .device = context_.device(),
                     .port = attributes.port_num,
                     .pd = parts_.pd,
                     .mtu_bytes = bytes_of(attributes.path_mtu),
                     .first_psn = attributes.rq_psn,
                     .receive_ring = receives_.offset(),
                     .lane = lane_};
  record_.errand.state.store(Errand::State::idle);
  record_.door.open(attributes.dest_qp_num);
}

// Nobody comes through the door. It is open so that a bad receive can slam it.
void QueuePair::take_datagrams(const ibv_qp_attr& attributes) {
  if (state() == IBV_QPS_INIT) {
    record_.listing = {.type = IBV_QPT_UD};
    record_.door.open(0);
    receives_.expect_datagrams();
    parts_.receive_completions->expect_datagrams();
  }
  sends_.set_qkey(attributes.qkey);
  node_.datagrams().open({&context_, qpn_, attributes.port_num, attributes.qkey}, entry_);
}

// Returns the entry that flushes a receive which the peer had begun on, if there is one.
std::optional<Entry> QueuePair::shut_door() {
  Door& door = record_.door;
  if (parts_.type == IBV_QPT_UD) node_.datagrams().close(qpn_);
  door.shut();
  const auto visitor = door.wait_out(node_.fabric(), node_.slot(), door.state().visits(), record_.peer_life.load());
  if (visitor != Door::Visitor::left) parts_.receive_completions->allow_for_lost_ticket();
  if (visitor == Door::Visitor::dead) door.remove_dead_visitor();
  visitor_stalled_ = visitor_stalled_ || visitor == Door::Visitor::stalled;
  const std::uint32_t claim = record_.claim.exchange(0);
  return claim != 0 ? receives_.flush_claimed(qpn_, claim - 1) : std::nullopt;
}

void QueuePair::enter_error() {
  attributes_.qp_state = attributes_.cur_qp_state = IBV_QPS_ERR;
  const std::optional<Entry> begun = shut_door();
  sends_.flush(qpn_);
  if (begun) parts_.receive_completions->write(*begun, Gather());
  if (own_receives_) {
    flush_receives();
  } else {
    parts_.receive_completions->reveal();
    if (dialect() == Dialect::verbs) raise(IBV_EVENT_QP_LAST_WQE_REACHED);
  }
}

void QueuePair::flush_receives() {
  while (const std::optional<Entry> entry = receives_.flush_next(qpn_)) {
    parts_.receive_completions->write(*entry, Gather());
  }
}

// Drops every outstanding request with no completion.
void QueuePair::reset() {
  const std::optional<Entry> begun = shut_door();
  CompletionQueue& receive_completions = *parts_.receive_completions;
  receive_completions.settle();
  parts_.send_completions->settle();
  parts_.send_completions->disown(qpn_);
  sends_.reset();
  if (begun) receives_.discard(*begun);
  if (own_receives_) {
    while (const std::optional<Entry> entry = receives_.flush_next(qpn_)) receives_.discard(*entry);
  }

  const Offset lane = std::exchange(lane_, 0);
  if (lane == 0) return;
  if (!visitor_stalled_) {
    receive_completions.close_lane(lane);
    return;
  }
  receive_completions.abandon_lane(lane);
  receives_.abandon();
  errand_buffer_.abandon();
}

}  // namespace cqpoll::mock
