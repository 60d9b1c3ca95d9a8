#include "mock_verbs/engine/queue_pair.h"

#include "mock_verbs/engine/remote_copy.h"
#include "mock_verbs/engine/transitions.h"

namespace cqpoll::mock {

QueuePair::QueuePair(Node& node, Context& context, const InitAttributes& init)
    : context_(context),
      node_(node),
      init_(init),
      receives_(init.shared_receives != nullptr
                    ? *init.shared_receives
                    : own_receives_.emplace(context, node.receive_queues(), init.pd, init.capacity.max_recv_wr,
                                            init.capacity.max_recv_sge, nullptr)),
      sends_(node, context, init.pd, init.type, *init.send_completions, init.capacity, init.signal_all,
             init.continues_after_error),
      qpn_(node_.allocate_qp_number()),
      record_(node_.arena().queue_pairs[index_of(qpn_)]),
      entry_{qpn_, receives_, sends_.slots(), *init.send_completions, *init.receive_completions, *this, init.owner} {
  attributes_.cap = init.capacity;
  record_.copy_request.buffer = 0;
  node_.queues().add(entry_);
  context_.add_listener(*this);
  node_.agent().subscribe(Topic::queue_pairs, *this);
}

// Unless the driver purges them, completions that have already been written stay in their completion queues. The
// specification allows both.
QueuePair::~QueuePair() {
  node_.agent().unsubscribe(Topic::queue_pairs, *this);
  context_.remove_listener(*this);
  const std::lock_guard lock(lock_);
  reset();
  if (context_.spec().quirks.purges_completions_at_destroy) drop_completions();
  if (init_.subject != nullptr) context_.forget(init_.subject);
  node_.queues().remove(entry_);
  if (!requester_stalled_) node_.free_qp_number(qpn_);
  if (requester_stalled_) {
    init_.receive_completions->drain_sub_cqs();  // This waits for a poll that has just found this queue pair.
  }
}

void QueuePair::modify(const ibv_qp_attr& change, int mask) {
  const std::lock_guard lock(lock_);
  handle_responder_error();
  const ibv_qp_attr next = attributes_after(init_.type, attributes_, change, mask, context_.spec());
  record_.access.store(next.qp_access_flags);
  record_.min_rnr_timer.store(next.min_rnr_timer);
  const bool is_ready = next.qp_state == IBV_QPS_RTR || next.qp_state == IBV_QPS_RTS;
  if (init_.type == IBV_QPT_UD && is_ready) take_datagrams(next);
  if (next.qp_state != state()) {
    switch (next.qp_state) {
      case IBV_QPS_RESET:
        reset();
        // ConnectX discards the unpolled completions too, and programs that reuse a queue pair rely on that.
        if (api() == Api::verbs) drop_completions();
        break;
      case IBV_QPS_RTR:
        if (init_.type != IBV_QPT_UD) open_gate(next);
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
  was_moved_to_error_ = next.qp_state == IBV_QPS_ERR;
}

void QueuePair::drop_completions() const {
  init_.send_completions->drop(qpn_);
  init_.receive_completions->drop(qpn_);
}

ibv_qp_attr QueuePair::query() {
  const std::lock_guard lock(lock_);
  handle_responder_error();
  return attributes_;
}

int QueuePair::post_send(ibv_send_wr* request, ibv_send_wr** bad_wr) {
  const std::lock_guard lock(lock_);
  return post_locked(request, bad_wr);
}

int QueuePair::post_all_or_none(ibv_send_wr* request, ibv_send_wr** bad_wr) {
  const std::lock_guard lock(lock_);
  const int error = sends_.check(request, bad_wr);
  return error != 0 ? error : post_locked(request, bad_wr);
}

int QueuePair::post_locked(ibv_send_wr* request, ibv_send_wr** bad_wr) {
  if (state() != IBV_QPS_RTS) [[unlikely]] {
    if (state() < IBV_QPS_RTS || refuses_posts()) *bad_wr = request;
    if (state() < IBV_QPS_RTS) return context_.is_removed() ? EIO : EINVAL;
    if (refuses_posts()) return -EIO;
    if (loses_sends()) return sends_.post_and_lose(request, bad_wr);
  }
  const int error = sends_.post(request, bad_wr);
  if (sends_.has_failed() || sends_.is_waiting()) [[unlikely]] {
    follow_sends();
  }
  return error;
}

bool QueuePair::refuses_posts() const {
  return was_moved_to_error_ && context_.spec().quirks.late_send == Quirks::LateSend::refused;
}

// The driver asks for a second flush only for an empty queue that it knows to be in the error state. A queue that is
// not empty is flushed again only if the device has reported a request of it as failed.
bool QueuePair::loses_sends() {
  const bool may_lose = context_.spec().quirks.late_send == Quirks::LateSend::lost_behind_unsignalled_sends;
  if (!may_lose || state() != IBV_QPS_ERR) return false;
  return sends_.slots().is_empty() ? !was_moved_to_error_ : !sends_.has_reported_failure();
}

std::uint32_t QueuePair::free_send_slots() {
  const std::lock_guard lock(lock_);
  return sends_.slots().free_count();
}

int QueuePair::post_receive(ibv_recv_wr* request, ibv_recv_wr** bad_wr) {
  const std::lock_guard lock(lock_);
  if (state() == IBV_QPS_RESET || !own_receives_) [[unlikely]] {
    *bad_wr = request;
    return context_.is_removed() ? EIO : EINVAL;
  }
  if (refuses_posts()) [[unlikely]] {
    *bad_wr = request;
    return -EIO;
  }
  node_.datagrams().collect_for(receives_);
  const int error = receives_.post(request, bad_wr);
  if (state() == IBV_QPS_ERR) flush_receives();
  return error;
}

void QueuePair::service() {
  const std::lock_guard lock(lock_);
  handle_responder_error();
  if (record_.copy_request.state.load() == RemoteCopyRequest::State::posted && record_.gate.state().is_open()) {
    if (serve_copy_request(node_, record_.copy_request, bounce_buffer_)) {
      node_.fabric().slot(slot_of(attributes_.dest_qp_num)).notify(Topic::queue_pairs);
    } else {
      node_.agent().wake_at(*this, Clock::now());
    }
  }
  sends_.resume();
  follow_sends();
}

void QueuePair::follow_sends() {
  if (sends_.has_failed() && state() == IBV_QPS_RTS) {
    // On UC and UD, a failed send stops only the send queue, and the receive queue keeps working.
    attributes_.qp_state = attributes_.cur_qp_state = IBV_QPS_SQE;
    if (init_.type == IBV_QPT_RC) enter_error();
  }
  if (sends_.is_waiting()) node_.agent().wake_at(*this, sends_.resume_at());
}

void QueuePair::raise(ibv_event_type type) {
  if (init_.subject != nullptr) context_.raise(type, init_.subject);
}

void QueuePair::handle_responder_error() {
  const ResponderError error = record_.gate.state().error();
  if (error == ResponderError::none) return;
  // A bad receive raises no event, because the receive's own completion reports the error.
  if (error == ResponderError::bad_access) raise(IBV_EVENT_QP_ACCESS_ERR);
  if (error == ResponderError::bad_request) raise(IBV_EVENT_QP_REQ_ERR);
  enter_error();
}

void QueuePair::on_cq_overrun() {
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
  const std::optional<std::uint64_t> wr_id = node_.send_audit()->forget_users_of(qpn_, key);
  return state() != IBV_QPS_ERR ? wr_id : std::nullopt;
}

void QueuePair::open_gate(const ibv_qp_attr& attributes) {
  const std::uint32_t peer_slot = slot_of(attributes.dest_qp_num);
  const std::uint32_t peer_incarnation = node_.fabric().slot(peer_slot).incarnation.load();
  if (!ProcessSlot::is_alive(peer_incarnation)) return;  // No requester will ever come, so the gate stays closed.
  sub_cq_ = init_.receive_completions->open_sub_cq(peer_slot, peer_incarnation);
  node_.agent().watch(peer_slot, peer_incarnation);
  record_.peer_incarnation.store(peer_incarnation);
  record_.responder = {.type = init_.type,
                       .device = context_.device(),
                       .port = attributes.port_num,
                       .pd = init_.pd,
                       .mtu_bytes = bytes_of(attributes.path_mtu),
                       .first_psn = attributes.rq_psn,
                       .address = attributes.ah_attr,
                       .pkey = context_.spec().port(attributes.port_num)->pkeys[attributes.pkey_index],
                       .serves_fetches = attributes.max_dest_rd_atomic != 0,
                       .receive_ring = receives_.offset(),
                       .sub_cq = sub_cq_};
  record_.copy_request.state.store(RemoteCopyRequest::State::idle);
  record_.gate.open(attributes.dest_qp_num);
}

// Starts or updates the delivery of datagrams. No requester enters the gate of a UD queue pair. The gate is opened only
// so that a bad receive can close it with an error.
void QueuePair::take_datagrams(const ibv_qp_attr& attributes) {
  if (state() == IBV_QPS_INIT) {
    record_.responder = {.type = IBV_QPT_UD};
    record_.gate.open(0);
    receives_.expect_datagrams();
    init_.receive_completions->expect_datagrams();
  }
  sends_.set_qkey(attributes.qkey);
  node_.datagrams().open({&context_, qpn_, attributes.port_num, attributes.qkey}, entry_);
}

// Closes the gate and waits for the requester. If the peer had claimed a receive, returns the entry that flushes the
// receive.
std::optional<Cqe> QueuePair::close_gate() {
  ResponderGate& gate = record_.gate;
  if (init_.type == IBV_QPT_UD) node_.datagrams().close(qpn_);
  gate.close();
  const auto requester =
      gate.wait_for_requester(node_.fabric(), node_.slot(), gate.state().sequence(), record_.peer_incarnation.load());
  if (requester != ResponderGate::WaitResult::left) init_.receive_completions->allow_for_lost_ticket();
  if (requester == ResponderGate::WaitResult::dead) gate.remove_dead_requester();
  requester_stalled_ = requester_stalled_ || requester == ResponderGate::WaitResult::stalled;
  const std::uint32_t claim = record_.claim.exchange(0);
  return claim != 0 ? receives_.flush_claimed(qpn_, claim - 1) : std::nullopt;
}

void QueuePair::enter_error() {
  attributes_.qp_state = attributes_.cur_qp_state = IBV_QPS_ERR;
  const std::optional<Cqe> begun = close_gate();
  sends_.flush(qpn_);
  if (begun) init_.receive_completions->write(*begun, SgList());
  if (own_receives_) {
    flush_receives();
  } else {
    init_.receive_completions->reveal();
    if (api() == Api::verbs) raise(IBV_EVENT_QP_LAST_WQE_REACHED);
  }
}

void QueuePair::flush_receives() {
  while (const std::optional<Cqe> entry = receives_.flush_next(qpn_)) {
    init_.receive_completions->write(*entry, SgList());
  }
}

// Drops every outstanding request without writing a completion.
void QueuePair::reset() {
  const std::optional<Cqe> begun = close_gate();
  CompletionQueue& receive_completions = *init_.receive_completions;
  receive_completions.drain_sub_cqs();
  init_.send_completions->drain_sub_cqs();
  init_.send_completions->detach_from_send_queue(qpn_);
  sends_.reset();
  if (begun) receives_.discard(*begun);
  if (own_receives_) {
    while (const std::optional<Cqe> entry = receives_.flush_next(qpn_)) receives_.discard(*entry);
  }

  const Offset sub_cq = std::exchange(sub_cq_, 0);
  if (sub_cq == 0) return;
  if (!requester_stalled_) {
    receive_completions.close_sub_cq(sub_cq);
    return;
  }
  receive_completions.abandon_sub_cq(sub_cq);
  receives_.abandon();
  bounce_buffer_.abandon();
}

}  // namespace cqpoll::mock
