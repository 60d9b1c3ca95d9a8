#include "transport/adapters/protobuf/session.h"

#include <google/protobuf/descriptor.h>

#include <algorithm>
#include <string>
#include <utility>

namespace cqpoll::detail {

namespace {

using Kind = Envelope::Kind;

// A protobuf keeps its memory when it is cleared, so a session keeps only a few calls for reuse, and only small calls.
constexpr std::size_t kMaxSpareCalls = 16;
constexpr std::size_t kMaxSpareCallBytes = 16 * 1024;

Message error_reply(Kind kind, std::uint64_t call, Errc code, std::string_view reason) {
  return encode_message({.kind = kind, .code = static_cast<std::uint8_t>(code), .call = call}, reason);
}

}  // namespace

// A call that waits in the executor's queue. The executor may destroy a task without running it, so the destructor
// refuses a call whose handler has not run.
class Session::QueuedCall {
 public:
  explicit QueuedCall(Call& call) : call_(&call) {}
  QueuedCall(const QueuedCall&) = delete;
  // encode_message() throws Error only because of a body, and a refusal has no body.
  ~QueuedCall() {  // NOLINT(bugprone-exception-escape)
    if (call_ != nullptr) refuse(*call_, Errc::closed, "the server is stopping");
  }

  void run() {
    Call& call = *call_;
    if (call.controller.IsCanceled()) {
      call_ = nullptr;
      refuse(call, Errc::timed_out, "the call expired before its turn came");
      return;
    }
    // The pointer is copied because the handler may finish the call, and so destroy the session.
    const std::shared_ptr<Dispatcher> dispatcher = call.session->dispatcher_;
    if (!dispatcher->try_enter()) return;
    call_ = nullptr;
    run_handler(call);
    dispatcher->leave();
  }

 private:
  Call* call_;  // null once run() has passed the call on
};

Session::Session(std::shared_ptr<Dispatcher> dispatcher, Connection connection)
    : dispatcher_(std::move(dispatcher)), connection_(std::move(connection)) {
  spare_calls_.reserve(kMaxSpareCalls);
}

// on_release is called however the connection ends, and owns the session on behalf of all the handlers.
Handlers Session::handlers() {
  return {.on_message = [this](Connection& peer, Message message) { on_message(peer, std::move(message)); },
          .on_writable = [this](Connection& peer) { on_writable(peer); },
          .on_release = [self = shared_from_this()] { self->close(); }};
}

void Session::close() {
  Connection closed;  // declared first, so that the handle is dropped after the lock is released
  std::unique_lock lock(mutex_);
  closed = std::move(connection_);
  unsent_ = {};
  lock.unlock();
  closed.close();
  cancel(std::nullopt);
}

void Session::on_message(const Connection& connection, Message&& message) {
  const std::optional<Envelope> envelope = read_envelope(message);
  if (!envelope || envelope->kind > Kind::cancel) {
    connection.abort();
    return;
  }
  if (dispatcher_->is_closed()) return;
  if (envelope->kind == Kind::request) {
    on_request(*envelope, std::move(message));
  } else {
    cancel(envelope->call);
  }
}

void Session::on_request(const Envelope& envelope, Message&& message) {
  std::string storage;
  const std::string_view name = read_text(message, envelope, storage);
  if (last_method_ == nullptr || last_method_->descriptor->full_name() != name) last_method_ = dispatcher_->find(name);

  std::unique_lock lock(mutex_);
  // If the client is not reading its replies, stop it from sending more requests. on_writable() resumes.
  if (!unsent_.empty()) connection_.pause();
  if (last_method_ == nullptr) {
    const std::string reason = "the server has no method " + std::string(name);
    send(error_reply(Kind::refusal, envelope.call, Errc::no_such_method, reason));
    return;
  }
  if (calls_.size() == dispatcher_->max_calls || held_bytes_ >= dispatcher_->max_bytes) {
    send(error_reply(Kind::refusal, envelope.call, Errc::would_block,
                     "the server has max_calls or max_bytes of unfinished calls of this connection"));
    return;
  }
  if (spare_calls_.empty()) spare_calls_.push_back(std::make_unique<Call>());
  Call& call = *spare_calls_.back().release();
  spare_calls_.pop_back();
  call.id = envelope.call;
  call.request_bytes = message.size();
  held_bytes_ += call.request_bytes;
  call.controller.state_.is_cancelled = !connection_;  // another thread may have closed the session
  if (envelope.timeout_ms != 0) {
    call.controller.state_.deadline = rpc::Controller::Clock::now() + std::chrono::milliseconds(envelope.timeout_ms);
  }
  calls_.insert(call);
  lock.unlock();

  call.session = shared_from_this();
  call.envelope = envelope;
  call.encoded_request = std::move(message);
  // A reused call keeps its protobufs only for the same method. Otherwise run_handler() makes both anew.
  if (call.method != last_method_) call.request.reset();
  call.method = last_method_;
  if (dispatcher_->executor) {
    dispatcher_->executor([queued = std::make_shared<QueuedCall>(call)] { queued->run(); });
  } else {
    run_handler(call);
  }
}

void Session::run_handler(Call& call) {
  const auto [service, descriptor] = *call.method;
  if (!call.request) {
    call.request.reset(service->GetRequestPrototype(descriptor).New());
    call.response.reset(service->GetResponsePrototype(descriptor).New());
  }
  const bool is_parsed = read_body(call.encoded_request, call.envelope, *call.request);
  call.encoded_request = {};  // frees the receive buffers before the handler runs
  if (!is_parsed) {
    refuse(call, Errc::protocol_error, "the request is no " + call.request->GetTypeName());
    return;
  }
  service->CallMethod(descriptor, &call.controller, call.request.get(), call.response.get(), &call);
}

// Finishes a call whose handler has not run.
void Session::refuse(Call& call, Errc code, std::string_view reason) {
  const std::shared_ptr<Session> session = std::move(call.session);
  call.encoded_request = {};
  session->finish(call, error_reply(Kind::refusal, call.id, code, reason));
}

void Session::Call::Run() {
  const std::shared_ptr<Session> owner = std::move(session);
  owner->finish(*this, reply_to(*this));
}

Message Session::reply_to(const Call& call) try {
  if (call.controller.Failed()) {
    return error_reply(Kind::failure, call.id, Errc::call_failed, call.controller.ErrorText());
  }
  return encode_message({.kind = Kind::reply, .call = call.id}, {}, call.response.get());
} catch (const Error& error) {
  return error_reply(Kind::failure, call.id, Errc::call_failed,
                     std::string("the reply cannot be sent: ") + error.what());
}

// Sends the reply, and deletes the call or keeps it for reuse. The caller must keep the session alive.
void Session::finish(Call& call, Message&& reply) {
  std::unique_ptr<Call> owned(&call);
  const bool is_small = std::max(call.request_bytes, reply.size()) <= kMaxSpareCallBytes;
  std::unique_lock lock(mutex_);
  send(std::move(reply));
  calls_.erase(calls_.iterator_to(call));
  held_bytes_ -= call.request_bytes;
  if (call.is_in_cancel_callback) {
    static_cast<void>(owned.release());  // cancel() deletes the call when the callback has returned
    return;
  }
  // No other thread can reach the controller now, so the controller's lock is not needed.
  google::protobuf::Closure* on_cancel = call.controller.state_.on_cancel;
  if (on_cancel == nullptr && is_small && spare_calls_.size() < kMaxSpareCalls) {
    call.controller.state_ = {};
    if (call.response) call.response->Clear();
    spare_calls_.push_back(std::move(owned));
  }
  lock.unlock();
  if (on_cancel != nullptr) on_cancel->Run();
}

// Sends the reply, or queues it behind the replies that are waiting for room.
void Session::send(Message&& reply) {
  if (unsent_.empty() && try_send(reply)) return;
  held_bytes_ += reply.size();
  unsent_.push(std::move(reply));
}

// Returns false if the send queue is full, in which case `reply` holds the message to send later. A reply that is too
// large is replaced with an error. If the connection has ended, the reply counts as sent.
bool Session::try_send(Message& reply) {
  const std::error_code refusal = connection_.send(std::move(reply));
  if (!refusal) return true;
  if (refusal == Errc::would_block) return false;
  if (refusal != Errc::message_too_large) return true;
  // NOLINTNEXTLINE(bugprone-use-after-move): send() does not move from a message that it refuses
  const Envelope envelope = *read_envelope(reply);
  if (envelope.code == static_cast<std::uint8_t>(Errc::message_too_large)) {
    connection_.abort();  // even the error is too large, so the client cannot be told in any other way
    return true;
  }
  reply = error_reply(Kind::failure, envelope.call, Errc::message_too_large,
                      "the reply is above either side's max_message_size");
  return try_send(reply);
}

void Session::on_writable(const Connection& connection) {
  const std::lock_guard lock(mutex_);
  while (!unsent_.empty()) {
    Message& reply = unsent_.front();
    held_bytes_ -= reply.size();
    if (!try_send(reply)) {
      held_bytes_ += reply.size();  // try_send() may have replaced the reply
      return;
    }
    unsent_.pop();
  }
  connection.resume();
}

// Marks the calls with this id as cancelled and runs their NotifyOnCancel() callbacks. With no id, cancels all calls.
void Session::cancel(std::optional<std::uint64_t> id) {
  std::vector<std::pair<Call*, google::protobuf::Closure*>> callbacks;
  std::unique_lock lock(mutex_);
  const auto [first, end] = id ? calls_.equal_range(*id) : std::pair(calls_.begin(), calls_.end());
  for (auto next = first; next != end; ++next) {
    Call& call = *next;
    const std::lock_guard controller_lock(call.controller.mutex_);
    call.controller.state_.is_cancelled = true;
    if (call.controller.state_.on_cancel == nullptr) continue;
    callbacks.emplace_back(&call, std::exchange(call.controller.state_.on_cancel, nullptr));
    call.is_in_cancel_callback = true;
  }
  lock.unlock();
  for (const auto& [call, callback] : callbacks) {
    callback->Run();
    const std::lock_guard again(mutex_);
    call->is_in_cancel_callback = false;
    if (!call->is_linked()) delete call;  // the call finished while its callback ran
  }
}

}  // namespace cqpoll::detail
