#include "transport/adapters/protobuf/session.h"

#include <google/protobuf/descriptor.h>

#include <algorithm>
#include <new>
#include <string>
#include <utility>

namespace cqpoll::detail {

namespace {

using Kind = Envelope::Kind;

// A protobuf keeps its memory when it is cleared, so a session keeps only a few calls for reuse, and only small calls.
constexpr std::size_t kMaxSpareCalls = 16;
constexpr std::size_t kMaxSpareCallBytes = 16 * 1024;
constexpr std::size_t kShortReply = 128;  // an error would take as much memory
constexpr std::string_view kStopping = "the server is stopping";

// The call whose handler this thread is running. It may have been deleted already, so it may only be compared.
constinit thread_local const void* running_call = nullptr;

}  // namespace

// Sends the reply, and deletes the call or keeps it for reuse. If there is no memory for the reply, the client can only
// be told by the end of the connection. The caller must keep the session alive.
template <class MakeReply>
void Session::finish(Call& call, const MakeReply& make_reply) noexcept {
  if (dispatcher_->is_inherited()) return;
  std::unique_ptr<Call> owned(&call);
  std::unique_lock lock(mutex_, std::defer_lock);
  bool is_small = false;
  try {
    Message reply = make_reply();
    is_small = std::max(call.request_bytes, reply.size()) <= kMaxSpareCallBytes;
    lock.lock();
    // A handler does not begin while there are too many replies. That leaves the calls whose handlers have returned.
    if (has_too_many_replies() && running_call != &call && reply.size() > kShortReply) {
      reply = encode_error(Kind::failure, call.id, Errc::would_block,
                           "the server has max_bytes of replies that the client has not read");
    }
    replies_.send(std::move(reply));
  } catch (const std::exception&) {
    if (!lock) lock.lock();
    replies_.connection().abort();
  }

  calls_.erase(calls_.iterator_to(call));
  request_bytes_ -= call.request_bytes;
  if (call.running_on_cancel != nullptr) {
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

// A call that waits in the executor's queue. The executor may destroy a task without running it, so the destructor
// refuses a call whose handler has not run.
class Session::QueuedCall {
 public:
  explicit QueuedCall(Call& call) : session_(call.session), call_(&call) {}
  QueuedCall(const QueuedCall&) = delete;
  ~QueuedCall() {
    if (call_ == nullptr) return;
    const bool is_stopping = session_->dispatcher_->is_closed();
    refuse(*call_, Errc::closed, is_stopping ? kStopping : "the server's executor has dropped the call");
    session_->resume_deferred();
  }

  void run() {
    if (call_ == nullptr || session_->dispatcher_->is_inherited()) return;
    Call& call = *std::exchange(call_, nullptr);
    const Dispatcher::Entry entry(session_->dispatcher_);
    if (!entry) {
      refuse(call, Errc::closed, kStopping);
    } else if (call.controller.IsCanceled()) {
      session_->resume_deferred();
      refuse(call, Errc::timed_out, "the call expired before its turn came");
    } else if (!session_->defer_if_full(call)) {
      run_handler(call);
    }
  }

 private:
  const std::shared_ptr<Session> session_;
  Call* call_;  // null once run() has passed the call on
};

Session::Session(std::shared_ptr<Dispatcher> dispatcher, Connection connection)
    : dispatcher_(std::move(dispatcher)), replies_(std::move(connection)) {
  spare_calls_.reserve(kMaxSpareCalls);
}

// on_release is called however the connection ends, and owns the session on behalf of all the handlers.
Handlers Session::handlers() {
  return {.on_message = [this](Connection& peer, Message message) { on_message(peer, std::move(message)); },
          .on_writable = [this](Connection& peer) { on_writable(peer); },
          .on_release = [self = shared_from_this()] { self->close(); }};
}

void Session::close() noexcept {
  std::unique_lock lock(mutex_);
  while (!deferred_.empty()) {
    Call& call = deferred_.front();
    deferred_.pop_front();
    lock.unlock();
    refuse(call, Errc::closed, kStopping);
    lock.lock();
  }
  const Connection closed = replies_.close();
  lock.unlock();
  cancel_all();
}

void Session::on_message(const Connection& connection, Message&& message) {
  const std::optional<Envelope> envelope = read_envelope(message);
  if (!envelope || envelope->kind > Kind::cancel) {
    connection.abort();
    return;
  }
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
  if (!replies_.empty()) replies_.connection().pause();
  const auto send_refusal = [&](Errc code, std::string_view reason) {
    replies_.send(encode_error(Kind::refusal, envelope.call, code, reason));
  };
  const std::size_t held_bytes = request_bytes_ + replies_.bytes();
  if (dispatcher_->is_closed()) {
    send_refusal(Errc::closed, kStopping);
    return;
  }
  if (last_method_ == nullptr) {
    send_refusal(Errc::no_such_method, "the server has no method " + std::string(name));
    return;
  }
  if (calls_.size() == dispatcher_->max_calls || held_bytes >= dispatcher_->max_bytes) {
    send_refusal(Errc::would_block, "the server has max_calls or max_bytes of unfinished calls of this connection");
    return;
  }
  if (held_bytes >= dispatcher_->max_bytes / 4) message.shrink_to_fit();
  if (spare_calls_.empty()) spare_calls_.push_back(std::make_unique<Call>());
  Call& call = *spare_calls_.back().release();
  spare_calls_.pop_back();
  call.id = envelope.call;
  call.request_bytes = sizeof(Call) + message.footprint();
  request_bytes_ += call.request_bytes;
  call.controller.state_.is_cancelled = !replies_.connection();  // another thread may have closed the session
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
    execute(call);
  } else {
    run_handler(call);
  }
}

void Session::execute(Call& call) {
  std::shared_ptr<QueuedCall> queued;
  try {
    queued = std::make_shared<QueuedCall>(call);
  } catch (const std::bad_alloc&) {
    refuse(call, Errc::would_block, "the server is out of memory");
    resume_deferred();
    return;
  }
  dispatcher_->executor([queued = std::move(queued)] { queued->run(); });
}

// Returns true if the call has to wait. Otherwise the next call that waits may follow this one to the executor.
bool Session::defer_if_full(Call& call) {
  std::unique_lock lock(mutex_);
  if (has_too_many_replies()) {
    deferred_.push_back(call);
    return true;
  }
  const bool has_deferred = !deferred_.empty();
  lock.unlock();
  if (has_deferred) resume_deferred();
  return false;
}

// The executor may be called only on the poller.
void Session::resume_deferred() noexcept {
  if (dispatcher_->is_inherited()) return;
  const std::lock_guard lock(mutex_);
  if (deferred_.empty()) return;
  try {
    replies_.connection().poller().post([self = shared_from_this()] { self->execute_next_deferred(); });
  } catch (const std::bad_alloc&) {
    replies_.connection().abort();
  }
}

// The calls go back to the executor one by one, each when the previous one has begun. If they all went at once, most of
// them would only be deferred again.
void Session::execute_next_deferred() {
  std::unique_lock lock(mutex_);
  if (deferred_.empty() || has_too_many_replies() || dispatcher_->is_closed()) return;
  Call& call = deferred_.front();
  deferred_.pop_front();
  lock.unlock();
  execute(call);
}

void Session::run_handler(Call& call) {
  const auto [service, descriptor] = *call.method;
  try {
    if (!call.request) {
      call.response.reset(service->GetResponsePrototype(descriptor).New());
      call.request.reset(service->GetRequestPrototype(descriptor).New());
    }
    if (!read_body(call.encoded_request, call.envelope, *call.request)) {
      refuse(call, Errc::protocol_error, "the request is no " + std::string(call.request->GetTypeName()));
      return;
    }
  } catch (const std::bad_alloc&) {
    refuse(call, Errc::would_block, "the server is out of memory");
    return;
  }
  call.encoded_request = {};  // frees the receive buffers before the handler runs
  const void* const outer = std::exchange(running_call, &call);
  service->CallMethod(descriptor, &call.controller, call.request.get(), call.response.get(), &call);
  running_call = outer;
}

// Finishes a call whose handler has not run.
void Session::refuse(Call& call, Errc code, std::string_view reason) noexcept {
  const std::shared_ptr<Session> session = std::move(call.session);
  call.encoded_request = {};
  session->finish(call, [&] { return encode_error(Kind::refusal, call.id, code, reason); });
}

void Session::Call::Run() {
  const std::shared_ptr<Session> owner = std::move(session);
  owner->finish(*this, [this] { return reply_to(*this); });
}

Message Session::reply_to(const Call& call) try {
  if (call.controller.Failed()) {
    return encode_error(Kind::failure, call.id, Errc::call_failed, call.controller.ErrorText());
  }
  return encode_message({.kind = Kind::reply, .call = call.id}, {}, call.response.get());
} catch (const Error& error) {
  return encode_error(Kind::failure, call.id, Errc::call_failed,
                      std::string("the reply cannot be sent: ") + error.what());
}

void Session::on_writable(const Connection& connection) {
  std::unique_lock lock(mutex_);
  replies_.send_waiting();
  if (replies_.empty()) connection.resume();
  lock.unlock();
  execute_next_deferred();
}

// Marks the calls with this id as cancelled and runs their NotifyOnCancel() callbacks. With no id, cancels all calls.
void Session::cancel(std::optional<std::uint64_t> id) noexcept {
  boost::intrusive::slist<Call, boost::intrusive::cache_last<true>> with_callback;
  std::unique_lock lock(mutex_);
  const auto [first, end] = id ? calls_.equal_range(*id) : std::pair(calls_.begin(), calls_.end());
  for (auto next = first; next != end; ++next) {
    Call& call = *next;
    const std::lock_guard controller_lock(call.controller.mutex_);
    call.controller.state_.is_cancelled = true;
    if (call.controller.state_.on_cancel == nullptr) continue;
    call.running_on_cancel = std::exchange(call.controller.state_.on_cancel, nullptr);
    with_callback.push_back(call);
  }
  while (!with_callback.empty()) {
    Call* call = &with_callback.front();
    with_callback.pop_front();
    lock.unlock();
    call->running_on_cancel->Run();
    lock.lock();
    call->running_on_cancel = nullptr;
    if (!call->set_base_hook::is_linked()) delete call;  // the call finished while its callback ran
  }
}

}  // namespace cqpoll::detail
