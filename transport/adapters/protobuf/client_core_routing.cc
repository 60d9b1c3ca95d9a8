// Which replica gets a call, and when a call waits, fails or is tried on another replica.
#include <algorithm>
#include <new>
#include <utility>

#include "transport/adapters/protobuf/client_core.h"

namespace cqpoll::detail {

// Sends the call if a replica takes it now. Returns the error with which it has to fail, unless it was sent or may
// wait. A replica that refuses it reports on_writable or on_close later, and so has send_waiting() called.
const Error* ClientCore::route(Call& call, std::chrono::milliseconds time_left) noexcept {
  ReplicaSet full;
  while (Replica* replica = choose_replica(call, full)) {
    const std::error_code refusal = send(call, *replica, time_left);
    if (!refusal) return nullptr;
    if (refusal == Errc::message_too_large) return &too_large_;
    full[replica->index] = true;
  }
  return full.any() ? nullptr : why_not_waiting(call);
}

// A silent replica may only be slow, so it is better than none. It is not better than a refusal, or a short wait.
Replica* ClientCore::choose_replica(const Call& call, ReplicaSet full) {
  Replica* chosen = nullptr;
  bool has_one_that_answers = false;
  std::size_t index = last_chosen_;
  do {
    index = index + 1 == replicas_.size() ? 0 : index + 1;
    Replica& replica = *replicas_[index];
    if (replica.state != Replica::State::open || (replica.is_silent && has_one_that_answers)) continue;
    if (!call.is_plain && !replica.codec->has_extensions()) continue;
    if (!replica.is_silent && !std::exchange(has_one_that_answers, true)) chosen = nullptr;
    if (full[index] || call.refused_by[index]) continue;
    if (chosen == nullptr || replica.calls < chosen->calls) chosen = &replica;
  } while (index != last_chosen_);
  return chosen;
}

// For a call that no replica can take. It may wait for a connection that is made for it, or for a replica's very first.
const Error* ClientCore::why_not_waiting(const Call& call) const {
  if (call.refusal) return &*call.refusal;
  const Error* error = &unavailable_;
  for (const auto& replica : replicas_) {
    const bool is_first_attempt = replica->state == Replica::State::connecting && replica->attempts <= 1;
    if (is_first_attempt || (reconnect_ == Reconnect::for_a_call && !replica->has_connection())) return nullptr;
    if (replica->state == Replica::State::open && !call.is_plain && !replica->codec->has_extensions())
      error = &too_old_;
    if (replica->state == Replica::State::draining && error != &too_old_) error = &draining_;
  }
  return error;
}

// With several replicas, the call keeps its request in case it is refused.
std::error_code ClientCore::send(Call& call, Replica& replica, std::chrono::milliseconds time_left) noexcept try {
  request_codec_.stamp(call.request, call.id, static_cast<std::uint32_t>(time_left.count()));
  Message copy = call.method_number > replica.announced_methods ? prepare_for_method(call, replica) : Message();
  if (copy.empty() && replicas_.size() > 1) copy = call.request.share();
  const std::error_code refusal = replica.outbox.send(std::move(copy.empty() ? call.request : copy), call.stream);
  if (refusal) return refusal;
  call.replica = &replica;
  ++replica.calls;
  last_chosen_ = replica.index;
  if (checks_health_) note_request(replica);
  return refusal;
} catch (const std::bad_alloc&) {
  replica.outbox.connection().abort();
  return Errc::aborted;
}

// Tells the replica what the call's method number stands for. If the replica takes no numbers, this returns the request
// to send instead. Throws std::bad_alloc.
Message ClientCore::prepare_for_method(const Call& call, Replica& replica) {
  if (!replica.codec->has_extensions()) return method_numbers_.with_name(call.request, call.method_number);
  while (replica.announced_methods < call.method_number) {
    const Connection& connection = replica.outbox.connection();
    const std::error_code refusal =
        connection.send_beyond_limit(method_numbers_.announcement_of(replica.announced_methods + 1));
    if (refusal) return method_numbers_.with_name(call.request, call.method_number);
    ++replica.announced_methods;
  }
  return {};
}

void ClientCore::take_off_replica(Call& call) noexcept {
  Replica& replica = *std::exchange(call.replica, nullptr);
  if (--replica.calls == 0 && replica.state == Replica::State::draining) replica.outbox.connection().close();
}

void ClientCore::begin_draining(Replica& replica) noexcept {
  if (replica.state != Replica::State::open) return;
  replica.state = Replica::State::draining;
  if (replica.calls == 0) replica.outbox.connection().close();
}

// Returns false if the refusal is the call's outcome. Only a refusal that is about the replica, and not about the call,
// is worth another try.
bool ClientCore::queue_for_retry(Call& call, const Replica& replica, const Header& refusal) noexcept try {
  const Errc code = refusal.code;
  const bool is_about_replica =
      code == Errc::overloaded || code == Errc::draining || code == Errc::would_block || code == Errc::closed;
  if (!is_about_replica || replicas_.size() == 1) return false;
  call.refusal.emplace(code, std::string(refusal.text));
  call.refused_by[replica.index] = true;
  call.application_code = refusal.application_code;
  unsent_[call.stream].push_front(call);
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

// Routes the waiting calls of each stream in order, until one has to go on waiting. The large ones go first, as the
// server's replies do.
void ClientCore::send_waiting(Lock lock) noexcept {
  CallTable::List failing;
  for (const RpcStream stream : {RpcStream::large, RpcStream::ordinary}) {
    while (!unsent_[stream].empty()) {
      Call& call = unsent_[stream].front();
      std::chrono::milliseconds time_left{};
      if (call.deadline != Clock::time_point::max()) {
        time_left = std::max(std::chrono::ceil<std::chrono::milliseconds>(call.deadline - Clock::now()),
                             std::chrono::milliseconds(1));
      }
      if (const Error* failure = route(call, time_left)) {
        call.refusal = Error(*failure);
        withdraw(call, failing);
      } else if (call.replica != nullptr) {
        unsent_[stream].pop_front();
      } else {
        break;
      }
    }
  }
  fail_withdrawn(std::move(lock), failing, nullptr);
}

}  // namespace cqpoll::detail
