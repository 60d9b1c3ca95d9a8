// How a channel's calls start, are sent, and end.
#include "transport/adapters/protobuf/client_core.h"

#include <algorithm>
#include <new>
#include <typeinfo>
#include <utility>

#include "transport/adapters/protobuf/envelope.h"

namespace cqpoll::detail {

namespace {

constexpr std::chrono::milliseconds kMaxTimeout = std::chrono::hours(24);

bool is_valid_timeout(std::chrono::milliseconds length) { return length.count() >= 0 && length <= kMaxTimeout; }

// A server may report only these codes. The other codes describe this side, so a peer must not be able to claim them.
Errc code_of(const Envelope& envelope) {
  const auto code = static_cast<Errc>(envelope.code);
  for (const Errc known : {Errc::no_such_method, Errc::would_block, Errc::protocol_error, Errc::message_too_large,
                           Errc::timed_out, Errc::closed}) {
    if (code == known) return code;
  }
  return Errc::call_failed;
}

// Returns the reason if the message is no reply that `response` can take.
std::optional<Error> read_reply(const Message& message, const Envelope& envelope, google::protobuf::Message& response) {
  if (envelope.kind != Envelope::Kind::reply) {
    std::string storage;
    return Error(code_of(envelope), std::string(read_text(message, envelope, storage)));
  }
  if (read_body(message, envelope, response)) return std::nullopt;
  return Error(Errc::protocol_error, "the reply is no " + std::string(response.GetTypeName()));
}

// A short text needs no memory.
void set_failed(google::protobuf::RpcController& controller, const Error& error) try {
  controller.SetFailed(error.what());
} catch (const std::bad_alloc&) {
  controller.SetFailed("out of memory");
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

// A `done` that runs out of memory must not keep the other calls from ending.
void ClientCore::fail(const CallCompletion& completion, const Error& error, bool may_have_run) noexcept try {
  if (rpc::Controller* controller = rpc_controller_of(completion)) {
    const std::lock_guard lock(controller->mutex_);
    controller->state_.error = error;
    controller->state_.may_have_run = may_have_run;
  } else if (completion.controller != nullptr) {
    set_failed(*completion.controller, error);
  }
  completion.done->Run();
} catch (const std::bad_alloc&) {
  return;
}

// Moves a call that has had no reply to `failing`, and tells the server if the request was sent. If the send queue is
// full or memory is short, the server is not told, and its reply will be ignored.
void ClientCore::withdraw(Call& call, CallTable::List& failing) noexcept try {
  call.is_live = false;
  call.unlink();
  failing.push_back(call);
  if (call.was_sent && connection_.is_open())
    connection_.send(encode_message({.kind = Envelope::Kind::cancel, .call = call.id}));
} catch (const std::exception&) {
  return;
}

void ClientCore::fail_withdrawn(Lock lock, CallTable::List& failing, const Error& error) noexcept {
  const std::shared_ptr<ClientCore> self = weak_from_this().lock();  // a `done` may destroy the channel
  const bool is_on_poller = PollerHandle::is_any_current();
  if (is_on_poller) ++pollers_failing_calls_;
  while (!failing.empty()) {
    const CallCompletion completion = failing.front().completion;
    const bool was_sent = failing.front().was_sent;
    calls_.remove(failing.front());
    lock.unlock();
    fail(completion, error, was_sent);
    lock.lock();
  }
  if (is_on_poller) --pollers_failing_calls_;
  has_failed_calls_.notify_all();
  lock.unlock();
}

// Returns an error only if the call can never be sent. After any other refusal, `was_sent` stays false and the call
// waits for room or for the next connection.
std::error_code ClientCore::send(Call& call) noexcept try {
  const std::error_code refusal = connection_.send(std::move(call.request));
  call.was_sent = !refusal;
  return refusal && refusal == Errc::message_too_large ? refusal : std::error_code();
} catch (const std::bad_alloc&) {
  connection_.abort();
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

void ClientCore::start_call(std::string_view method, const google::protobuf::Message& request,
                            const CallCompletion& completion) try {
  if (generation_.is_inherited()) throw Error(Errc::forked, "the channel was made by the parent of this process");
  const std::chrono::milliseconds timeout = timeout_of(completion);
  // Serialising may be slow, so it is done before taking the lock, and the call's id is filled in afterwards.
  Message encoded = encode_message({.timeout_ms = static_cast<std::uint32_t>(timeout.count())}, method, &request);

  Lock lock(mutex_);
  if (state_ == State::closed) throw Error(cancelled_);
  if (calls_.size() == options_.max_calls) throw Error(Errc::would_block, "the channel has max_calls unfinished calls");
  const Clock::time_point deadline = timeout.count() != 0 ? Clock::now() + timeout : Clock::time_point::max();
  arm_deadline_timer(deadline);
  Call& call = calls_.add();
  call.deadline = deadline;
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

  if (!call.was_sent) unsent_.push_back(call);
  if (state_ != State::idle) return;
  const std::shared_ptr<ClientCore> self = shared_from_this();  // a `done` may destroy the channel
  lock.unlock();
  connect_after_backoff();
} catch (const Error& error) {
  fail(completion, error, false);
} catch (const std::bad_alloc&) {
  fail(completion, out_of_memory_, false);
}

// Sends the waiting calls in order, until the connection has no more room.
void ClientCore::send_waiting(Lock lock) {
  if (unsent_.empty()) return;
  CallTable::List failing;
  while (!unsent_.empty()) {
    Call& call = unsent_.front();
    const std::error_code permanent_refusal = send(call);
    if (permanent_refusal) {
      withdraw(call, failing);
    } else if (call.was_sent) {
      unsent_.pop_front();
    } else {
      break;
    }
  }
  fail_withdrawn(std::move(lock), failing, too_large_);
}

void ClientCore::cancel(std::uint64_t id) {
  if (generation_.is_inherited()) return;
  CallTable::List failing;
  Lock lock(mutex_);
  if (Call* call = calls_.find(id)) withdraw(*call, failing);
  fail_withdrawn(std::move(lock), failing, cancelled_);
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
  const CallCompletion completion = call->completion;
  calls_.remove(*call);
  lock.unlock();

  std::optional<Error> failure;
  try {
    failure = read_reply(message, *envelope, *completion.response);
  } catch (const std::bad_alloc&) {
    failure = out_of_memory_;
  }
  if (failure) {
    fail(completion, *failure, envelope->kind != Envelope::Kind::refusal);
  } else {
    completion.done->Run();
  }
}

// Makes sure that on_deadline() runs by `deadline`. All calls share one timer, which is set for the earliest deadline
// and left running when a call ends, so a call that ends in time usually costs no timer operation.
void ClientCore::arm_deadline_timer(Clock::time_point deadline) {
  if (deadline >= armed_deadline_) return;
  // Each expiry scans all calls, so the delay has a minimum.
  const auto delay = std::max<Clock::duration>(deadline - Clock::now(), std::chrono::milliseconds(1));
  // The lock is held until the timer is stored, so an older timer can never replace a newer timer.
  deadline_timer_ = transport_.start_timer(delay, [weak = weak_from_this(), deadline](std::error_code error) {
    // An error may be reported inside start_timer(), so this path must not take the lock. The error means that the
    // runtime has stopped, which ends the connection and with it the calls.
    if (error) return;
    if (const auto self = weak.lock()) self->on_deadline(deadline);
  });
  armed_deadline_ = deadline;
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
  try {
    arm_deadline_timer(next);
  } catch (const std::bad_alloc&) {
    fail_calls(std::move(lock), out_of_memory_,
               [](const Call& call) { return call.deadline != Clock::time_point::max(); });
    return;
  }
  fail_calls(std::move(lock), timed_out_, [now](const Call& call) { return call.deadline <= now; });
}

void ClientCore::close() noexcept {
  if (generation_.is_inherited()) return;
  // Dropping the connection silences its handlers and waits for a running handler, which may need the lock. So this
  // handle is declared before the lock.
  Connection ended;
  Lock lock(mutex_);
  state_ = State::closed;
  ended = std::move(connection_);
  // A poller must not block, and may itself be failing calls. At exit, a poller that is still there may never return.
  if (!PollerHandle::is_any_current() && !is_exiting()) {
    has_failed_calls_.wait(lock, [this] { return pollers_failing_calls_ == 0; });
  }
  fail_calls(std::move(lock), cancelled_, [](const Call&) { return true; });
}

}  // namespace cqpoll::detail
