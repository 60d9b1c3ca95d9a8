// How a channel's calls start, are sent, and end.
#include "transport/adapters/protobuf/client_core.h"

#include <algorithm>
#include <typeinfo>
#include <utility>
#include <vector>

#include "transport/adapters/protobuf/envelope.h"

namespace cqpoll::detail {

namespace {

constexpr std::chrono::milliseconds kMaxTimeout = std::chrono::hours(24);

bool is_valid_timeout(std::chrono::milliseconds length) { return length.count() >= 0 && length <= kMaxTimeout; }

Error cancellation() { return {Errc::cancelled, "the call was cancelled"}; }

// A server may report only these codes. The other codes describe this side, so a peer must not be able to claim them.
Errc code_of(const Envelope& envelope) {
  const auto code = static_cast<Errc>(envelope.code);
  for (const Errc known : {Errc::no_such_method, Errc::would_block, Errc::protocol_error, Errc::message_too_large,
                           Errc::timed_out, Errc::closed}) {
    if (code == known) return code;
  }
  return Errc::call_failed;
}

// Returns null if the call has no controller, or has a controller of another class.
rpc::Controller* rpc_controller_of(const CallCompletion& completion) {
  google::protobuf::RpcController* controller = completion.controller;
  if (controller == nullptr || typeid(*controller) != typeid(rpc::Controller)) return nullptr;
  return static_cast<rpc::Controller*>(controller);
}

}  // namespace

ClientCore::ClientCore(const Transport& transport, std::string address, rpc::ChannelOptions options)
    : transport_(transport),
      address_(std::move(address)),
      options_(std::move(options)),
      backoff_(options_.first_backoff) {
  if (!is_valid_timeout(options_.timeout) || !is_valid_timeout(options_.longest_backoff) || backoff_.count() < 1 ||
      backoff_ > options_.longest_backoff) {
    throw Error(Errc::invalid_option,
                "a channel's timeout is from 0 to a day, and its first_backoff from 1 ms to longest_backoff, which is "
                "at most a day");
  }
  if (options_.max_calls == 0 || options_.max_calls > UINT32_MAX) {
    throw Error(Errc::invalid_option, "max_calls must be from 1 to 4294967295");
  }
}

void ClientCore::fail(const CallCompletion& completion, const Error& error, bool may_have_run) {
  if (rpc::Controller* controller = rpc_controller_of(completion)) {
    const std::lock_guard lock(controller->mutex_);
    controller->state_.error = error;
    controller->state_.may_have_run = may_have_run;
  } else if (completion.controller != nullptr) {
    completion.controller->SetFailed(error.what());
  }
  completion.done->Run();
}

ClientCore::RemovedCall ClientCore::remove(Call& call) {
  const RemovedCall removed{call.completion, call.was_sent};
  calls_.remove(call);
  return removed;
}

// Removes a call that has had no reply, and tells the server if the request was sent. If the send queue is full, the
// server is not told, and its reply will be ignored.
ClientCore::RemovedCall ClientCore::withdraw(Call& call) {
  if (call.was_sent) {
    connection_.send(encode_message({.kind = Envelope::Kind::cancel, .call = call.id}));
  } else if (const auto place = std::ranges::find(unsent_, call.id); place != unsent_.end()) {
    unsent_.erase(place);
  }
  return remove(call);
}

void ClientCore::fail_calls(Lock lock, const Error& error, const std::function<bool(const Call&)>& should_fail) {
  std::vector<RemovedCall> failed;
  for (Call& call : calls_) {
    if (call.is_live && should_fail(call)) failed.push_back(withdraw(call));
  }
  const std::shared_ptr<ClientCore> self = shared_from_this();  // a `done` may destroy the channel
  const bool is_on_poller = PollerHandle::is_any_current();
  if (is_on_poller) ++pollers_failing_calls_;
  lock.unlock();
  for (const RemovedCall& call : failed) fail(call.completion, error, call.was_sent);
  lock.lock();
  if (is_on_poller) --pollers_failing_calls_;
  has_failed_calls_.notify_all();
}

// Returns an error only if the call can never be sent. After any other refusal, `was_sent` stays false and the call
// waits for room or for the next connection.
std::error_code ClientCore::send(Call& call) {
  const std::error_code refusal = connection_.send(std::move(call.request));
  call.was_sent = !refusal;
  if (refusal && (refusal == Errc::message_too_large || refusal == Errc::forked)) return refusal;
  return {};
}

std::chrono::milliseconds ClientCore::timeout_of(const CallCompletion& completion) const {
  rpc::Controller* controller = rpc_controller_of(completion);
  if (controller == nullptr) return options_.timeout;
  const std::lock_guard lock(controller->mutex_);
  const std::chrono::milliseconds timeout = controller->state_.timeout.value_or(options_.timeout);
  if (!is_valid_timeout(timeout)) throw Error(Errc::invalid_option, "a call's timeout must be from 0 to a day");
  return timeout;
}

// Lets Controller::StartCancel() find the call. Returns false if StartCancel() has been called already.
bool ClientCore::bind_controller(const Call& call) {
  rpc::Controller* controller = rpc_controller_of(call.completion);
  if (controller == nullptr) return true;
  const std::lock_guard lock(controller->mutex_);
  controller->state_.client = weak_from_this();
  controller->state_.call = call.id;
  controller->state_.may_have_run = true;
  return !controller->state_.is_cancelled;
}

void ClientCore::start_call(const std::string& method, const google::protobuf::Message& request,
                            const CallCompletion& completion) try {
  const std::chrono::milliseconds timeout = timeout_of(completion);
  // Serialising may be slow, so it is done before taking the lock, and the call's id is filled in afterwards.
  Message encoded = encode_message({.timeout_ms = static_cast<std::uint32_t>(timeout.count())}, method, &request);

  Lock lock(mutex_);
  if (state_ == State::closed) throw cancellation();
  if (calls_.is_full(options_.max_calls)) throw Error(Errc::would_block, "the channel has max_calls unfinished calls");
  Call& call = calls_.add();
  call.completion = completion;
  set_call_id(encoded, call.id);
  call.request = std::move(encoded);
  std::error_code refusal;
  if (!bind_controller(call)) {
    refusal = Errc::cancelled;
  } else if (state_ == State::open && unsent_.empty()) {
    refusal = send(call);
  }
  if (refusal) {
    calls_.remove(call);
    throw Error(refusal, "the request was not sent: " + refusal.message());
  }

  call.deadline = timeout.count() != 0 ? Clock::now() + timeout : Clock::time_point::max();
  arm_deadline_timer(call.deadline);
  if (!call.was_sent) unsent_.push_back(call.id);
  if (state_ != State::idle) return;
  const std::shared_ptr<ClientCore> self = shared_from_this();  // a `done` may destroy the channel
  lock.unlock();
  connect_after_backoff();
} catch (const Error& error) {
  fail(completion, error, false);
}

// Sends the waiting calls in order, until the connection has no more room.
void ClientCore::send_waiting(Lock lock) {
  std::vector<CallCompletion> too_large;
  while (!unsent_.empty()) {
    Call& call = *calls_.find(unsent_.front());
    const std::error_code permanent_refusal = send(call);
    if (permanent_refusal) {
      too_large.push_back(remove(call).completion);
    } else if (!call.was_sent) {
      break;
    }
    unsent_.pop_front();
  }
  lock.unlock();
  for (const CallCompletion& completion : too_large) {
    fail(completion, Error(Errc::message_too_large, "the request is above either side's max_message_size"), false);
  }
}

void ClientCore::cancel(std::uint64_t id) {
  Lock lock(mutex_);
  Call* call = calls_.find(id);
  if (call == nullptr) return;
  const RemovedCall removed = withdraw(*call);
  lock.unlock();
  fail(removed.completion, cancellation(), removed.was_sent);
}

void ClientCore::on_message(const Connection& connection, const Message& message) {
  const std::optional<Envelope> envelope = read_envelope(message);
  Lock lock(mutex_);
  if (!envelope || envelope->kind < Envelope::Kind::reply) [[unlikely]] {
    connection.abort();
    fail_calls(std::move(lock), Error(Errc::protocol_error, address_ + " is not an RPC server of cqpoll's"),
               [](const Call& call) { return call.was_sent; });
    return;
  }
  backoff_ = options_.first_backoff;
  Call* call = calls_.find(envelope->call);
  if (call == nullptr || !call->was_sent) return;
  const CallCompletion completion = remove(*call).completion;
  lock.unlock();

  if (envelope->kind != Envelope::Kind::reply) {
    std::string storage;
    const Error error(code_of(*envelope), std::string(read_text(message, *envelope, storage)));
    fail(completion, error, envelope->kind == Envelope::Kind::failure);
  } else if (!read_body(message, *envelope, *completion.response)) {
    fail(completion, Error(Errc::protocol_error, "the reply is no " + completion.response->GetTypeName()), true);
  } else {
    completion.done->Run();
  }
}

// Makes sure that on_deadline() runs by `deadline`. All calls share one timer, which is set for the earliest deadline
// and left running when a call ends, so a call that ends in time usually costs no timer operation.
void ClientCore::arm_deadline_timer(Clock::time_point deadline) {
  if (deadline >= armed_deadline_) return;
  armed_deadline_ = deadline;
  // Each expiry scans all calls, so the delay has a minimum.
  const auto delay = std::max<Clock::duration>(deadline - Clock::now(), std::chrono::milliseconds(1));
  // The lock is held until the timer is stored, so an older timer can never replace a newer timer.
  deadline_timer_ = transport_.start_timer(delay, [weak = weak_from_this(), deadline](std::error_code error) {
    // An error may be reported inside start_timer(), so this path must not take the lock. The error means that the
    // runtime has stopped or the process has forked, and no deadline can be enforced after that.
    if (error) return;
    if (const auto self = weak.lock()) self->on_deadline(deadline);
  });
}

void ClientCore::on_deadline(Clock::time_point deadline) {
  Lock lock(mutex_);
  if (deadline != armed_deadline_) return;  // this timer was replaced too late to be cancelled
  armed_deadline_ = Clock::time_point::max();
  const Clock::time_point now = Clock::now();
  Clock::time_point next = Clock::time_point::max();
  for (const Call& call : calls_) {
    if (call.is_live && call.deadline > now) next = std::min(next, call.deadline);
  }
  arm_deadline_timer(next);
  fail_calls(std::move(lock), Error(Errc::timed_out, address_ + " did not reply by the call's deadline"),
             [now](const Call& call) { return call.deadline <= now; });
}

void ClientCore::close() {
  // Dropping the connection silences its handlers and waits for a running handler, which may need the lock. So this
  // handle is declared before the lock.
  Connection ended;
  Lock lock(mutex_);
  state_ = State::closed;
  ended = std::move(connection_);
  // A poller must not block, and may itself be in fail_calls().
  if (!PollerHandle::is_any_current()) has_failed_calls_.wait(lock, [this] { return pollers_failing_calls_ == 0; });
  fail_calls(std::move(lock), cancellation(), [](const Call&) { return true; });
}

}  // namespace cqpoll::detail
