// How a channel's calls start and end.
#include "transport/adapters/protobuf/client_core.h"

#include <algorithm>
#include <array>
#include <new>
#include <utility>

namespace cqpoll::detail {

namespace {

constexpr std::chrono::milliseconds kMaxTimeout = std::chrono::hours(24);

bool is_valid_timeout(std::chrono::milliseconds length) { return length.count() >= 0 && length <= kMaxTimeout; }

// A replica whose name cannot be looked up is only down, so a channel of replicas does not wait for the answer.
rpc::ChannelOptions checked(rpc::ChannelOptions options, ClientCore::Reconnect reconnect) {
  if (!is_valid_timeout(options.timeout) || !is_valid_timeout(options.longest_backoff) ||
      options.first_backoff.count() < 1 || options.first_backoff > options.longest_backoff) {
    throw Error(Errc::invalid_option,
                "a channel's timeout is from 0 to a day, and its first_backoff from 1 ms to longest_backoff, which is "
                "at most a day");
  }
  if (options.probe_interval.count() < 1 || options.probe_interval > kMaxTimeout) {
    throw Error(Errc::invalid_option, "probe_interval must be from 1 ms to a day");
  }
  if (options.max_calls == 0 || options.max_calls > UINT32_MAX) {
    throw Error(Errc::invalid_option, "max_calls must be from 1 to 4294967295");
  }
  options.connect.features = kRpcExtensions;
  if (reconnect == ClientCore::Reconnect::in_background) options.connect.lookup_wait = {};
  return options;
}

std::vector<std::unique_ptr<Replica>> make_replicas(const std::vector<std::string>& addresses,
                                                    std::chrono::milliseconds backoff) {
  if (addresses.empty() || addresses.size() > kMaxReplicas)
    throw Error(Errc::invalid_option, "a channel has from 1 to 64 replicas");
  std::vector<std::unique_ptr<Replica>> replicas;
  replicas.reserve(addresses.size());
  for (const std::string& address : addresses)
    replicas.push_back(std::make_unique<Replica>(replicas.size(), address, backoff));
  return replicas;
}

// Names the server, if the channel has only one.
Error error_about(const std::vector<std::string>& addresses, const char* otherwise, Errc code, const char* what) {
  return {code, (addresses.size() == 1 ? addresses[0] : otherwise) + what};
}

// A short text needs no memory.
void set_failed(google::protobuf::RpcController& controller, const Error& error) try {
  controller.SetFailed(error.what());
} catch (const std::bad_alloc&) {
  controller.SetFailed("out of memory");
}

}  // namespace

ClientCore::ClientCore(const Transport& transport, const std::vector<std::string>& addresses,
                       rpc::ChannelOptions options, Reconnect reconnect)
    : transport_(transport),
      options_(checked(std::move(options), reconnect)),
      reconnect_(reconnect),
      request_codec_(Codec::of(options_.connect.wire)),
      checks_health_(reconnect == Reconnect::in_background || options_.connect.wire == Wire::brpc),
      replicas_(make_replicas(addresses, options_.first_backoff)),
      timed_out_(error_about(addresses, "the replica", Errc::timed_out, " did not reply by the call's deadline")),
      draining_(error_about(addresses, "every replica that is up", Errc::draining, " is draining")) {
  last_chosen_ = random_() % replicas_.size();  // or all clients would begin with the same replica
}

// A `done` that runs out of memory must not keep the other calls from ending.
void ClientCore::fail(const CallCompletion& completion, const Error& error, bool may_have_run,
                      std::int32_t application_code) noexcept try {
  if (rpc::Controller* controller = completion.own_controller) {
    const std::lock_guard lock(controller->mutex_);
    controller->may_have_run_.store(may_have_run);
    controller->set_error(error, application_code);
  } else if (completion.controller != nullptr) {
    set_failed(*completion.controller, error);
  }
  completion.done->Run();
} catch (const std::bad_alloc&) {
  return;
}

// Moves a call that has had no reply to `failing`, and tells the server if the request was sent. If memory is
// short, the server is not told, and its reply will be ignored.
void ClientCore::withdraw(Call& call, CallTable::List& failing) noexcept {
  call.is_live = false;
  call.unlink();
  failing.push_back(call);
  call.may_have_run = call.replica != nullptr;
  if (call.replica == nullptr) return;
  Outbox& outbox = call.replica->outbox;
  try {
    std::optional<Message> notice =
        outbox.connection().is_open() ? request_codec_.encode_cancel(call.id) : std::nullopt;
    if (notice) outbox.send_notice(std::move(*notice), call.stream);  // on that stream it cannot overtake the request
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): as the comment above says
  }
  take_off_replica(call);
}

void ClientCore::fail_withdrawn(Lock lock, CallTable::List& failing, const Error* error) noexcept {
  if (failing.empty()) return;
  const std::shared_ptr<ClientCore> self = weak_from_this().lock();  // a `done` may destroy the channel
  const bool is_on_poller = PollerHandle::is_any_current();
  if (is_on_poller) ++pollers_failing_calls_;
  while (!failing.empty()) {
    Call& call = failing.front();
    const CallCompletion completion = call.completion;
    const bool may_have_run = call.may_have_run;
    const Error cause = error != nullptr ? *error : call.refusal.value_or(cancelled_);
    const std::int32_t application_code = error != nullptr ? 0 : call.application_code;
    Message request = std::move(call.request);
    calls_.remove(call);
    lock.unlock();
    request = {};  // releasing its attachment may run the application's code
    fail(completion, cause, may_have_run, application_code);
    lock.lock();
  }
  if (is_on_poller) --pollers_failing_calls_;
  has_failed_calls_.notify_all();
  lock.unlock();
}

std::chrono::milliseconds ClientCore::timeout_of(const CallCompletion& completion) const {
  if (completion.own_controller == nullptr) return options_.timeout;
  const std::chrono::milliseconds timeout = completion.own_controller->timeout_.load();
  if (timeout == rpc::Controller::kNoTimeout) return options_.timeout;
  if (!is_valid_timeout(timeout)) throw Error(Errc::invalid_option, "a call's timeout must be from 0 to a day");
  return timeout;
}

// Lets Controller::StartCancel() find the call. Returns false if StartCancel() has been called already.
bool ClientCore::bind_controller(const Call& call) {
  rpc::Controller* controller = call.completion.own_controller;
  if (controller == nullptr) return true;
  const std::lock_guard lock(controller->mutex_);
  controller->client_ = weak_from_this();
  // Relaxed: the controller's lock orders the first for StartCancel(), and the channel's lock the second for `done`.
  controller->call_.store(call.id, std::memory_order_relaxed);
  controller->may_have_run_.store(true, std::memory_order_relaxed);
  return !controller->is_cancelled_.load();
}

// The request leaves as early as it can. The lock keeps its reply from being handled before the rest has been done.
void ClientCore::start_call(const google::protobuf::MethodDescriptor& method, const google::protobuf::Message& request,
                            const CallCompletion& completion) try {
  if (generation_.is_inherited()) throw Error(Errc::forked, "the channel was made by the parent of this process");
  const std::chrono::milliseconds timeout = timeout_of(completion);
  Contents contents{request};
  if (const rpc::Controller* controller = completion.own_controller) {
    if (controller->is_cancelled_.load()) throw Error(cancelled_);
    contents.metadata = unless_empty(controller->request_metadata_);
    contents.attachment = unless_empty(controller->request_attachment_);
  }
  // Serialising may be slow, so it is done before taking the lock.
  const RpcStream stream = stream_for_attachment(contents.attachment_size());
  const bool takes_number = options_.connect.wire == Wire::cqpoll && stream == RpcStream::ordinary;
  const std::uint8_t number = takes_number ? method_numbers_.number_of(method.full_name()) : 0;
  Message encoded = request_codec_.encode_request({method, number, timeout.count() != 0}, contents);

  Lock lock(mutex_);
  if (is_closed_) throw Error(cancelled_);
  if (calls_.size() == options_.max_calls) throw Error(Errc::would_block, "the channel has max_calls unfinished calls");
  Call& call = calls_.add();
  call.completion = completion;
  call.request = std::move(encoded);
  call.stream = stream;
  call.method_number = number;
  call.is_plain = contents.is_plain();
  const Error* failure = unsent_[call.stream].empty() ? route(call, timeout) : nullptr;

  call.deadline = timeout.count() != 0 ? Clock::now() + timeout : Clock::time_point::max();
  try {
    arm_deadline_timer(call.deadline);
  } catch (const std::bad_alloc&) {
    failure = &out_of_memory_;
  }
  if (!bind_controller(call)) failure = &cancelled_;
  if (failure == nullptr && call.replica == nullptr) {
    unsent_[call.stream].push_back(call);
    if (reconnect_ == Reconnect::for_a_call && replicas_[0]->state == Replica::State::idle) must_reconnect_ = true;
  }
  if (failure == nullptr && !must_reconnect_) [[likely]] {
    return;
  }

  const std::shared_ptr<ClientCore> self = shared_from_this();  // a `done` may destroy the channel
  const bool must_reconnect = std::exchange(must_reconnect_, false);
  CallTable::List failing;
  if (failure != nullptr) {
    call.refusal = *failure;
    withdraw(call, failing);
  }
  fail_withdrawn(std::move(lock), failing, nullptr);
  if (!must_reconnect) return;
  for (const auto& replica : replicas_) connect_after_backoff(*replica);
} catch (const Error& error) {
  fail(completion, error, false);
} catch (const std::bad_alloc&) {
  fail(completion, out_of_memory_, false);
}

void ClientCore::cancel(std::uint64_t id) {
  if (generation_.is_inherited()) return;
  CallTable::List failing;
  Lock lock(mutex_);
  if (Call* call = calls_.find(id)) withdraw(*call, failing);
  fail_withdrawn(std::move(lock), failing, &cancelled_);
}

// on_open() has set the replica's codec, on this very poller.
void ClientCore::on_message(Replica& replica, const Connection& connection, Message&& message) {
  Header header;
  std::string storage;
  const bool is_valid = replica.codec->decode(message, header, storage) && !header.is_from_client();
  Lock lock(mutex_);
  if (!is_valid) [[unlikely]] {
    connection.abort();
    fail_calls(std::move(lock),
               Error(Errc::protocol_error, replica.address + " is not an RPC server on this channel's wire"),
               [&](const Call& call) { return call.replica == &replica; });
    return;
  }
  replica.backoff = options_.first_backoff;
  const bool was_avoided = replica.is_silent || replica.state == Replica::State::connecting;
  if (replica.state == Replica::State::connecting) replica.state = Replica::State::open;
  note_heard(replica);
  const bool is_leaving = header.kind == Header::Kind::drain_notice || header.code == Errc::draining;
  if (is_leaving) begin_draining(replica);

  Call* call = header.kind != Header::Kind::drain_notice ? calls_.find(header.call) : nullptr;
  const bool is_awaited = call != nullptr && call->replica == &replica;
  if (is_awaited) take_off_replica(*call);
  if (!is_awaited || (header.kind == Header::Kind::refusal && queue_for_retry(*call, replica, header))) {
    send_waiting(std::move(lock));
    return;
  }
  const CallCompletion completion = call->completion;
  std::optional<Message> request;
  if (!call->request.empty()) request = std::move(call->request);
  calls_.remove(*call);
  if (is_leaving || was_avoided) [[unlikely]] {
    send_waiting(std::move(lock));
  } else {
    lock.unlock();
  }
  request.reset();
  complete(completion, header, std::move(message));
}

// Takes a reply, a failure or a refusal.
void ClientCore::complete(const CallCompletion& completion, Header& header, Message&& message) const {
  rpc::Controller* controller = completion.own_controller;
  const bool has_attachment = message.size() != header.body.end();
  std::optional<Error> failure;
  try {
    if (header.kind != Header::Kind::reply) {
      failure.emplace(header.code, std::string(header.text));
    } else if (header.unsupported != nullptr) {
      failure.emplace(Errc::protocol_error, std::string("the reply cannot be read: ") + header.unsupported);
    } else if (has_attachment && controller == nullptr) {
      failure.emplace(Errc::protocol_error, "the reply has an attachment, so the call needs an rpc::Controller");
    } else if (!read_body(message, header.body, *completion.response)) {
      failure.emplace(Errc::protocol_error, "the reply is no " + std::string(completion.response->GetTypeName()));
    }
  } catch (const std::bad_alloc&) {
    failure = out_of_memory_;
  }
  if (controller != nullptr && !header.metadata.empty()) controller->response_metadata_ = std::move(header.metadata);
  if (failure) {
    fail(completion, *failure, header.kind != Header::Kind::refusal, header.application_code);
    return;
  }
  if (has_attachment) {
    message.drop_front(header.body.end());
    controller->response_attachment_ = std::move(message);
  }
  completion.done->Run();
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
    // runtime has stopped, which ends the connections and with them the calls.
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
  // Dropping a connection silences its handlers and waits for a running handler, which may need the lock. So these
  // handles are declared before the lock.
  std::array<Connection, kMaxReplicas> ended;
  Lock lock(mutex_);
  is_closed_ = true;
  for (const auto& replica : replicas_) {
    replica->state = Replica::State::closed;
    ended[replica->index] = replica->outbox.take_connection();
  }
  // A poller must not block, and may itself be failing calls. At exit, a poller that is still there may never return.
  if (!PollerHandle::is_any_current() && !is_exiting()) {
    has_failed_calls_.wait(lock, [this] { return pollers_failing_calls_ == 0; });
  }
  fail_calls(std::move(lock), cancelled_, [](const Call&) { return true; });
}

}  // namespace cqpoll::detail
