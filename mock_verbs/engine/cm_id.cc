#include "mock_verbs/engine/cm_id.h"

#include "mock_verbs/engine/cm_addresses.h"

namespace cqpoll::mock {
namespace {

using MessageKind = CmMessage::Kind;

constexpr std::chrono::seconds kResponseTimeout{10};  // Linux waits about a minute: too long for a test.
constexpr std::chrono::seconds kTimeWait{4};
// A real request takes milliseconds to prepare and to arrive, and programs such as perftest rely on that delay to start
// listening. So a request waits this long for a listener. The wait is generous because a busy machine can delay the
// listener by much more than milliseconds.
constexpr std::chrono::seconds kWaitForListener{1};
constexpr std::chrono::milliseconds kResendRequestAfter{10};
constexpr std::size_t kLargestBacklog = 1024;

// The event statuses with which the lookup of a datagram service fails.
constexpr int kNoSuchService = 1;
constexpr int kLookupRejected = 2;

}  // namespace

CmId::CmId(CmHost& host, const Fabric& fabric, std::uint32_t number, bool for_datagrams)
    : host_(host), fabric_(fabric), number_(number), for_datagrams_(for_datagrams) {}

void CmId::expect(bool holds, const char* rule) const {
  if (!holds) refuse(EINVAL, state_ == State::closed ? "its connection has ended; make a new id" : rule);
}

void CmId::enter(State state, std::optional<Clock::duration> timeout) {
  state_ = state;
  will_resend_request_ = false;
  deadline_ = timeout ? Clock::now() + *timeout : Clock::time_point::max();
  host_.wake_at(deadline_);
}

void CmId::send(MessageKind kind, const CmConnParams& params, int reason) {
  host_.send({kind, for_datagrams_, reason, {.number = number_}, peer_, source_, destination_, params});
}

void CmId::raise(rdma_cm_event_type type, int status, const CmConnParams& params, CmId* new_id) {
  events_.push_back({type, status, params, new_id});
  if (queue_ != nullptr) queue_->push({subject_});
}

void CmId::set_event_queue(EventQueue* queue, void* subject) {
  queue_ = queue;
  subject_ = subject;
  if (queue == nullptr) return;
  for (std::size_t index = 0; index < events_.size(); ++index) queue->push({subject});
}

CmId::Event CmId::take_event() {
  const Event event = events_.front();
  events_.pop_front();
  return event;
}

void CmId::bind(const CmAddress& address) {
  expect(state_ == State::idle, "it is bound already");
  CmAddress source = address;
  if (!is_any(source) && !find_device(fabric_, source)) refuse(EADDRNOTAVAIL, "that is no address of this machine");
  if (source.port == 0 || !options_.shares_port) {
    port_ = host_.ports().claim(for_datagrams_, source, options_.ipv6_only);
  }
  source_ = source;
  if (!is_any(source)) removals_at_binding_ = fabric_.link_state().devices[source.device].removed.changes.load();
  enter(State::bound);
}

void CmId::resolve_address(const std::optional<CmAddress>& source, const CmAddress& destination) {
  if (state_ == State::idle) bind(source.value_or(CmAddress{destination.family}));
  expect(state_ == State::bound, "it listens, or its address is resolved already");
  expect(source_.family == destination.family, "the two addresses are of different families");
  CmAddress found = destination;
  if (is_any(found)) found.ip = loopback_of(found.family);
  if (!find_device(fabric_, found)) {
    raise(RDMA_CM_EVENT_ADDR_ERROR, -EHOSTUNREACH);
    return;
  }
  if (!is_up(fabric_, found) || (!is_any(source_) && !is_up(fabric_, source_))) {
    raise(RDMA_CM_EVENT_ADDR_ERROR, -ETIMEDOUT);
    return;
  }
  destination_ = found;
  if (is_any(source_)) {
    found.port = source_.port;
    source_ = found;
    removals_at_binding_ = fabric_.link_state().devices[found.device].removed.changes.load();
  }
  enter(State::resolved);
  raise(RDMA_CM_EVENT_ADDR_RESOLVED);
}

void CmId::resolve_route() {
  expect(state_ == State::resolved, "its address has to be resolved first, and its route only once");
  enter(State::routed);
  raise(RDMA_CM_EVENT_ROUTE_RESOLVED);
}

void CmId::listen(int backlog) {
  if (state_ == State::idle) bind({AF_INET});
  expect(state_ == State::bound || state_ == State::listening, "an id that has a destination cannot listen");
  if (!port_) port_ = host_.ports().claim(for_datagrams_, source_, options_.ipv6_only);
  backlog_ = backlog > 0 ? std::min(static_cast<std::size_t>(backlog), kLargestBacklog) : kLargestBacklog;
  enter(State::listening);
}

bool CmId::listens_to(const CmMessage& request) const {
  const CmAddress& wanted = request.destination;
  if (state_ != State::listening || for_datagrams_ != request.for_datagrams || source_.port != wanted.port) {
    return false;
  }
  if (!is_any(source_)) return source_.ip == wanted.ip;
  return is_ipv4(wanted.ip) ? source_.family == AF_INET || !options_.ipv6_only : source_.family == AF_INET6;
}

void CmId::connect(const CmConnParams& params) {
  expect(state_ == State::routed, "its route has to be resolved first, and it connects only once");
  request_ = params;
  if (!fabric_.settings().chaos_seed) gives_up_on_listener_ = Clock::now() + kWaitForListener;
  send_request();
}

void CmId::send_request() {
  enter(State::connecting, kResponseTimeout);
  // If no process holds the port, the request goes to this process's own dispatcher, which rejects it.
  peer_ = host_.ports().holder_of(for_datagrams_, destination_).value_or(host_.own_comm_id());
  send(MessageKind::request, request_);
}

void CmId::add_connect_request(CmId& new_id, const CmMessage& request) {
  new_id.source_ = request.destination;
  new_id.destination_ = request.source;
  new_id.removals_at_binding_ = fabric_.link_state().devices[request.destination.device].removed.changes.load();
  new_id.peer_ = request.from;
  new_id.peer_params_ = request.params;
  new_id.enter(State::requested);
  raise(RDMA_CM_EVENT_CONNECT_REQUEST, 0, request.params, &new_id);
}

void CmId::accept(const CmConnParams& params) {
  expect(state_ == State::requested, "only the new id of a connection request can accept, and only once");
  if (for_datagrams_) {
    enter(State::closed);
  } else {
    enter(State::accepted, kResponseTimeout);
  }
  send(MessageKind::reply, params);
}

void CmId::reject(const CmConnParams& params, int reason) {
  expect(state_ == State::requested || state_ == State::replied, "it has no request or reply to reject");
  enter(State::closed);
  send(MessageKind::reject, params, reason);
}

void CmId::establish() {
  expect(state_ == State::replied, "it has had no CONNECT_RESPONSE");
  enter(State::connected);
  send(MessageKind::ready_to_use);
}

bool CmId::disconnect() {
  expect(state_ >= State::connecting, "it has no connection");
  if (state_ != State::connected && state_ != State::accepted) return false;
  enter(State::disconnecting, kResponseTimeout);
  send(MessageKind::disconnect);
  return true;
}

void CmId::close() {
  if (is_connecting()) {
    send(MessageKind::reject, {}, state_ == State::connecting ? kRejectedForTimeout : kRejectedByProgram);
  }
  if (state_ == State::connected) send(MessageKind::disconnect);
  enter(State::closed);
  port_.reset();
}

void CmId::receive(const CmMessage& message) {
  switch (message.kind) {
    case MessageKind::reply:
      if (state_ != State::connecting) {
        host_.send(rejection_of(message, kRejectedForTimeout));
        return;
      }
      peer_ = message.from;
      peer_params_ = message.params;
      enter(for_datagrams_ ? State::closed : State::replied);
      raise(for_datagrams_ ? RDMA_CM_EVENT_ESTABLISHED : RDMA_CM_EVENT_CONNECT_RESPONSE, 0, message.params);
      return;
    case MessageKind::ready_to_use:
      if (state_ != State::accepted) return;
      enter(State::connected);
      raise(RDMA_CM_EVENT_ESTABLISHED);
      return;
    case MessageKind::reject: on_reject(message.reason, message.params); return;
    case MessageKind::disconnect:
      send(MessageKind::disconnected);
      on_disconnect(0);
      return;
    case MessageKind::disconnected: on_disconnect(0); return;
    case MessageKind::request: return;
  }
}

void CmId::on_reject(int reason, const CmConnParams& params) {
  if (!is_connecting()) {
    on_disconnect(0);
    return;
  }
  if (state_ == State::connecting && reason == kRejectedForNoListener && Clock::now() < gives_up_on_listener_) {
    enter(State::connecting, kResendRequestAfter);
    will_resend_request_ = true;
    return;
  }
  // Linux reports no event to a passive side that has not accepted yet. Its rdma_accept() fails instead.
  const bool is_reported = state_ != State::requested;
  enter(State::closed);
  if (!is_reported) return;
  if (!for_datagrams_) {
    raise(RDMA_CM_EVENT_REJECTED, reason, params);
    return;
  }
  raise(RDMA_CM_EVENT_UNREACHABLE, reason == kRejectedForNoListener ? kNoSuchService : kLookupRejected, params);
}

void CmId::on_disconnect(int status) {
  if (state_ < State::replied || state_ > State::disconnecting) return;
  enter(State::time_wait, kTimeWait);
  raise(RDMA_CM_EVENT_DISCONNECTED, status);
}

void CmId::on_timeout() {
  if (will_resend_request_) {
    send_request();
    return;
  }
  if (state_ == State::disconnecting) {
    on_disconnect(-ETIMEDOUT);
    return;
  }
  const bool was_connecting = is_connecting();
  close();
  if (was_connecting) {
    raise(RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT);
  } else {
    raise(RDMA_CM_EVENT_TIMEWAIT_EXIT);
  }
}

Clock::time_point CmId::service() {
  const bool has_device = !knows_of_removal_ && source_.device != CmAddress::kAnyDevice;
  if (has_device && fabric_.link_state().devices[source_.device].removed.changes.load() != removals_at_binding_) {
    knows_of_removal_ = true;
    close();
    raise(RDMA_CM_EVENT_DEVICE_REMOVAL);
  }
  // The kernel would have closed the ids of a dead process, so act as if the peer had rejected or disconnected.
  if (peer_.incarnation != 0 && host_.has_died(peer_)) on_reject(kRejectedByProgram, {});
  if (Clock::now() >= deadline_) on_timeout();
  return deadline_;
}

}  // namespace cqpoll::mock
