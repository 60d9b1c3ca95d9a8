#include "transport/adapters/protobuf/caller.h"

#include "transport/adapters/protobuf/envelope.h"

namespace cqpoll::detail {

namespace {

constexpr std::chrono::milliseconds kLongestTimeout = std::chrono::hours(24);

bool is_a_timeout(std::chrono::milliseconds length) { return length.count() >= 0 && length <= kLongestTimeout; }

Error cancellation() { return {Errc::cancelled, "the call was cancelled"}; }

// A peer may not claim just any code, as the others say what became of this side.
Errc code_of(const Envelope& envelope) {
  const auto code = static_cast<Errc>(envelope.code);
  for (const Errc known : {Errc::no_such_method, Errc::would_block, Errc::protocol_error, Errc::message_too_large,
                           Errc::timed_out, Errc::closed}) {
    if (code == known) return code;
  }
  return Errc::call_failed;
}

}  // namespace

rpc::Controller* Caller::Client::own_controller() const {
  return controller != nullptr && typeid(*controller) == typeid(rpc::Controller)
             ? static_cast<rpc::Controller*>(controller)
             : nullptr;
}

Caller::Caller(const Transport& transport, std::string address, rpc::ChannelOptions options)
    : transport_(transport),
      address_(std::move(address)),
      options_(std::move(options)),
      backoff_(options_.first_backoff) {
  if (!is_a_timeout(options_.timeout) || !is_a_timeout(options_.longest_backoff) || backoff_.count() < 1 ||
      backoff_ > options_.longest_backoff)
    throw Error(Errc::invalid_option,
                "a channel's timeout is from 0 to a day, and its first_backoff from 1 ms to longest_backoff, which is "
                "at most a day");
  if (options_.max_calls == 0 || options_.max_calls > UINT32_MAX)
    throw Error(Errc::invalid_option, "max_calls must be from 1 to 4294967295");
}

void Caller::fail(const Client& client, const Error& error, bool may_have_run) {
  if (rpc::Controller* controller = client.own_controller()) {
    const std::lock_guard lock(controller->mutex_);
    controller->state_.error = error;
    controller->state_.may_have_run = may_have_run;
  } else if (client.controller != nullptr) {
    client.controller->SetFailed(error.what());
  }
  client.done->Run();
}

Caller::Call& Caller::add_call() {
  if (free_slots_.empty()) {
    free_slots_.reserve(std::bit_ceil(slots_.size() + 1));  // so that ending a call cannot fail
    slots_.push_back({.id = slots_.size()});
    free_slots_.push_back(static_cast<std::uint32_t>(slots_.back().id));
  }
  Call& call = slots_[free_slots_.back()];
  free_slots_.pop_back();
  call.id += std::uint64_t{1} << 32;
  call.is_live = true;
  call.was_sent = false;
  return call;
}

Caller::Call* Caller::find(std::uint64_t id) {
  const auto slot = static_cast<std::uint32_t>(id);
  return slot < slots_.size() && slots_[slot].id == id && slots_[slot].is_live ? &slots_[slot] : nullptr;
}

Caller::Ended Caller::remove(Call& call) {
  call.is_live = false;
  call.request = {};
  free_slots_.push_back(static_cast<std::uint32_t>(call.id));
  return {call.client, call.was_sent};
}

// With a full queue the server is not told, and its reply is ignored.
Caller::Ended Caller::withdraw(Call& call) {
  if (call.was_sent) {
    connection_.send(seal({.kind = Envelope::Kind::cancel, .call = call.id}));
  } else if (const auto place = std::ranges::find(unsent_, call.id); place != unsent_.end()) {
    unsent_.erase(place);
  }
  return remove(call);
}

template <class Condition>
void Caller::fail_calls(Lock lock, const Error& error, Condition condition) {
  std::vector<Ended> failed;
  for (Call& call : slots_) {
    if (call.is_live && condition(call)) failed.push_back(withdraw(call));
  }
  const std::shared_ptr<Caller> self = shared_from_this();  // a `done` may destroy the channel
  const int counts = PollerHandle::is_any_current() ? 1 : 0;
  pollers_failing_ += counts;
  lock.unlock();
  for (const Ended& call : failed) fail(call.client, error, call.was_sent);
  lock.lock();
  pollers_failing_ -= counts;
  has_failed_calls_.notify_all();
}

// Returns an error only if the call can never be sent.
std::error_code Caller::send(Call& call) {
  const std::error_code refusal = connection_.send(std::move(call.request));
  call.was_sent = !refusal;
  return refusal && (refusal == Errc::message_too_large || refusal == Errc::forked) ? refusal : std::error_code();
}

std::chrono::milliseconds Caller::timeout_of(const Client& client) const {
  rpc::Controller* controller = client.own_controller();
  if (controller == nullptr) return options_.timeout;
  const std::lock_guard lock(controller->mutex_);
  const std::chrono::milliseconds timeout = controller->state_.timeout.value_or(options_.timeout);
  if (!is_a_timeout(timeout)) throw Error(Errc::invalid_option, "a call's timeout must be from 0 to a day");
  return timeout;
}

// Lets StartCancel() find the call. Returns false if that came first.
bool Caller::bind_controller(const Call& call) {
  rpc::Controller* controller = call.client.own_controller();
  if (controller == nullptr) return true;
  const std::lock_guard lock(controller->mutex_);
  controller->state_.caller = weak_from_this();
  controller->state_.call = call.id;
  controller->state_.may_have_run = true;
  return !controller->state_.is_cancelled;
}

void Caller::call(const std::string& method, const google::protobuf::Message& request, const Client& client) try {
  const std::chrono::milliseconds timeout = timeout_of(client);
  Message sealed = seal({.timeout_ms = static_cast<std::uint32_t>(timeout.count())}, method, &request);

  Lock lock(mutex_);
  if (phase_ == Phase::closed) throw cancellation();
  if (free_slots_.empty() && slots_.size() == options_.max_calls)
    throw Error(Errc::would_block, "the channel has max_calls unfinished calls");
  Call& call = add_call();
  call.client = client;
  number(sealed, call.id);
  call.request = std::move(sealed);
  std::error_code refusal;
  if (!bind_controller(call)) refusal = Errc::cancelled;
  if (!refusal && phase_ == Phase::open && unsent_.empty()) refusal = send(call);
  if (refusal) {
    remove(call);
    throw Error(refusal, "the request was not sent: " + refusal.message());
  }

  call.deadline = timeout.count() != 0 ? Clock::now() + timeout : Clock::time_point::max();
  watch_deadline(call.deadline);
  if (!call.was_sent) unsent_.push_back(call.id);
  if (phase_ != Phase::idle) return;
  const std::shared_ptr<Caller> self = shared_from_this();  // a `done` may destroy the channel
  lock.unlock();
  connect_after_backoff();
} catch (const Error& error) {
  fail(client, error, false);
}

void Caller::send_waiting(Lock lock) {
  std::vector<Client> too_large;
  for (; !unsent_.empty(); unsent_.pop_front()) {
    Call& call = *find(unsent_.front());
    if (send(call)) {
      too_large.push_back(remove(call).client);
    } else if (!call.was_sent) {
      break;
    }
  }
  lock.unlock();
  for (const Client& client : too_large)
    fail(client, Error(Errc::message_too_large, "the request is above either side's max_message_size"), false);
}

void Caller::cancel(std::uint64_t id) {
  Lock lock(mutex_);
  Call* call = find(id);
  if (call == nullptr) return;
  const Ended ended = withdraw(*call);
  lock.unlock();
  fail(ended.client, cancellation(), ended.was_sent);
}

void Caller::on_message(const Connection& connection, const Message& message) {
  const std::optional<Envelope> envelope = envelope_of(message);
  Lock lock(mutex_);
  if (!envelope || envelope->kind < Envelope::Kind::reply) [[unlikely]] {
    connection.abort();
    return fail_calls(std::move(lock), Error(Errc::protocol_error, address_ + " is not an RPC server of cqpoll's"),
                      [](const Call& call) { return call.was_sent; });
  }
  backoff_ = options_.first_backoff;
  Call* call = find(envelope->call);
  if (call == nullptr || !call->was_sent) return;
  const Client client = remove(*call).client;
  lock.unlock();

  if (std::string spare; envelope->kind != Envelope::Kind::reply)
    return fail(client, Error(code_of(*envelope), std::string(text_of(message, *envelope, spare))),
                envelope->kind == Envelope::Kind::failure);
  if (!read_body(message, *envelope, *client.response))
    return fail(client, Error(Errc::protocol_error, "the reply is no " + client.response->GetTypeName()), true);
  client.done->Run();
}

// One timer for all calls, so that a call that ends in time costs none.
void Caller::watch_deadline(Clock::time_point deadline) {
  if (deadline >= watched_deadline_) return;
  watched_deadline_ = deadline;
  // Not too often, as each time looks at every call; nor too far ahead, as a timer that is replaced stays until then.
  const auto delay =
      std::clamp<Clock::duration>(deadline - Clock::now(), std::chrono::milliseconds(1), std::chrono::seconds(1));
  transport_.call_after(delay, [weak = weak_from_this(), deadline] {
    if (const auto self = weak.lock()) self->on_deadline(deadline);
  });
}

void Caller::on_deadline(Clock::time_point watched) {
  Lock lock(mutex_);
  if (watched != watched_deadline_) return;
  const Clock::time_point now = Clock::now();
  Clock::time_point next = watched_deadline_ = Clock::time_point::max();
  for (const Call& call : slots_) {
    if (call.is_live && call.deadline > now) next = std::min(next, call.deadline);
  }
  watch_deadline(next);
  fail_calls(std::move(lock), Error(Errc::timed_out, address_ + " did not reply by the call's deadline"),
             [now](const Call& call) { return call.deadline <= now; });
}

// Handlers that a scope drops unheard must not leave calls waiting.
void Caller::connect() {
  Lock lock(mutex_);
  if (phase_ == Phase::closed) return;
  phase_ = Phase::connecting;
  const std::uint64_t attempt = ++attempts_;
  lock.unlock();
  const std::shared_ptr<Caller> guard(this, [self = shared_from_this(), attempt](Caller*) {
    self->on_close(Error(Errc::stopped, "the channel's scope has closed"), attempt);
  });
  try {
    Connection connection = transport_.start_connect(
        address_,
        {.on_open = [this](Connection& opened) { on_open(opened); },
         .on_message = [this](Connection& from, const Message& message) { on_message(from, message); },
         .on_writable = [this](Connection&) { send_waiting(Lock(mutex_)); },
         .on_close = [guard, attempt](Connection&, const Error& error) { guard->on_close(error, attempt); }},
        options_.connect);
    const std::lock_guard held(mutex_);
    if (phase_ == Phase::connecting && attempt == attempts_) std::swap(connection_, connection);
  } catch (const Error& error) {
    on_close(error, attempt);
    throw;
  }
}

// It connects when the timer is destroyed, so that after a stop, which drops timers, the attempt is made and fails.
void Caller::connect_after_backoff() {
  Lock lock(mutex_);
  if (phase_ != Phase::idle || unsent_.empty()) return;
  phase_ = Phase::backing_off;
  const Clock::duration delay = next_attempt_ - Clock::now();
  lock.unlock();
  std::shared_ptr<void> alarm(nullptr, [weak = weak_from_this()](void*) {
    try {
      if (const auto self = weak.lock()) self->connect();
    } catch (const Error&) {
      return;  // its calls have been told
    }
  });
  transport_.call_after(delay, [alarm = std::move(alarm)] {});
}

void Caller::on_open(const Connection& connection) {
  Lock lock(mutex_);
  if (phase_ == Phase::closed) return connection.close();
  phase_ = Phase::open;
  if (!connection_) connection_ = connection;
  send_waiting(std::move(lock));
}

// Calls that were not sent get one attempt to connect.
void Caller::on_close(const Error& error, std::uint64_t attempt) {
  Connection ended;
  Lock lock(mutex_);
  if (attempt != attempts_ || (phase_ != Phase::connecting && phase_ != Phase::open)) return;
  const bool fails_all = phase_ == Phase::connecting;
  ended = std::move(connection_);
  next_attempt_ = Clock::now() + std::chrono::microseconds(backoff_) * (500 + random_() % 501) / 1000;
  backoff_ = std::min(2 * backoff_, options_.longest_backoff);
  phase_ = Phase::idle;
  fail_calls(std::move(lock),
             error ? error : Error(Errc::closed, address_ + " closed the connection before it replied"),
             [fails_all](const Call& call) { return fails_all || call.was_sent; });
  connect_after_backoff();
}

// Dropping the connection silences its handlers, and waits for one that is running.
void Caller::close() {
  Connection ended;
  Lock lock(mutex_);
  phase_ = Phase::closed;
  ended = std::move(connection_);
  if (!PollerHandle::is_any_current()) has_failed_calls_.wait(lock, [this] { return pollers_failing_ == 0; });
  fail_calls(std::move(lock), cancellation(), [](const Call&) { return true; });
}

ConnectionInfo Caller::info() const {
  const std::lock_guard lock(mutex_);
  return connection_.info();
}

}  // namespace cqpoll::detail
