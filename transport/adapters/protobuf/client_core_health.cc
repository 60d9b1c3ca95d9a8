// How a channel tells a frozen replica from one whose handlers are slow. A replica that owes an answer and falls silent
// is sent a probe, which any live server answers at once. An idle channel runs no timer for this.
#include <new>
#include <utility>

#include "transport/adapters/protobuf/client_core.h"

namespace cqpoll::detail {

void ClientCore::note_heard(Replica& replica) noexcept {
  replica.was_heard = true;
  replica.is_silent = replica.owes_answer = replica.has_probe = false;
}

void ClientCore::note_request(Replica& replica) noexcept {
  replica.owes_answer = true;
  if (!replica.is_check_pending) schedule_check(replica);
}

// A connection that cannot be watched is aborted, here and below, because its calls might otherwise wait for ever.
void ClientCore::send_probe(Replica& replica) noexcept try {
  replica.has_probe = true;
  replica.outbox.connection().send_beyond_limit(request_codec_.encode_probe());
  note_request(replica);
} catch (const std::bad_alloc&) {
  replica.outbox.connection().abort();
}

// The check runs on the connection's poller, and only then schedules the next. So a poller that has been held up does
// not blame the replica for answers that it has yet to read.
void ClientCore::schedule_check(Replica& replica) noexcept try {
  const auto on_time = [weak = weak_from_this(), &replica, attempt = replica.attempts,
                        poller = replica.outbox.connection().poller()](std::error_code stopped) {
    if (stopped) return;
    const auto run_check = [weak, &replica, attempt] {
      if (const auto self = weak.lock()) self->check(replica, attempt);
    };
    try {
      poller.post(run_check);
    } catch (const std::bad_alloc&) {
      run_check();
    }
  };
  replica.check_timer = transport_.start_timer(options_.probe_interval, on_time);
  replica.is_check_pending = true;
} catch (const std::bad_alloc&) {
  replica.outbox.connection().abort();
}

// On cqpoll's wire the transport ends the connection of a frozen replica. On brpc's, that has to be done here.
void ClientCore::check(Replica& replica, std::uint64_t attempt) noexcept {
  Lock lock(mutex_);
  if (attempt != replica.attempts || !replica.outbox.connection()) return;
  replica.is_check_pending = false;
  const bool was_heard = std::exchange(replica.was_heard, false);
  replica.silent_checks = was_heard ? 0 : replica.silent_checks + 1;
  if (replica.calls == 0 && !replica.owes_answer) return;
  replica.is_silent = replica.has_probe && !was_heard;
  const std::chrono::milliseconds silence = replica.silent_checks * options_.probe_interval;
  if (replica.is_silent && options_.connect.wire == Wire::brpc && silence >= transport_.peer_timeout()) {
    replica.is_frozen = true;
    replica.outbox.connection().abort();
  } else if (was_heard || replica.has_probe) {
    schedule_check(replica);
  } else {
    send_probe(replica);
  }
  send_waiting(std::move(lock));
}

}  // namespace cqpoll::detail
