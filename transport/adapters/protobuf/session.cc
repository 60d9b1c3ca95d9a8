#include "transport/adapters/protobuf/session.h"

namespace cqpoll::detail {

namespace {

using Kind = Envelope::Kind;

// A protobuf keeps its memory when it is cleared, so only a few calls are kept, and only small ones.
constexpr std::size_t kMostSpareCalls = 16;
constexpr std::size_t kLargestSpareCall = 16 * 1024;

Message error_reply(Kind kind, std::uint64_t call, Errc code, std::string_view reason) {
  return seal({.kind = kind, .code = static_cast<std::uint8_t>(code), .call = call}, reason);
}

}  // namespace

// A call on its way through the executor, which may destroy it unrun.
class Session::Ticket {
 public:
  explicit Ticket(Call& call) : call_(&call) {}
  Ticket(const Ticket&) = delete;
  ~Ticket() {
    if (call_ != nullptr) refuse(*call_, Errc::closed, "the server is stopping");
  }

  void redeem() {
    if (call_->controller.IsCanceled())
      return refuse(*std::exchange(call_, nullptr), Errc::timed_out, "the call expired before its turn came");
    const std::shared_ptr<ServerCore> server = call_->session->server_;
    if (!server->enter()) return;
    serve(*std::exchange(call_, nullptr));
    server->leave();
  }

 private:
  Call* call_;
};

Session::Session(std::shared_ptr<ServerCore> server, Connection connection)
    : server_(std::move(server)), connection_(std::move(connection)) {
  spare_calls_.reserve(kMostSpareCalls);
}

// However the connection ends, its handlers are destroyed.
Handlers Session::handlers() {
  const std::shared_ptr<Session> guard(this, [self = shared_from_this()](Session*) { self->close(); });
  return {.on_message = [guard](Connection& peer, Message message) { guard->on_message(peer, std::move(message)); },
          .on_writable = [this](Connection& peer) { on_writable(peer); }};
}

void Session::close() {
  Connection closed;
  std::unique_lock lock(mutex_);
  closed = std::move(connection_);
  unsent_ = {};
  lock.unlock();
  closed.close();
  cancel(std::nullopt);
}

void Session::on_message(const Connection& connection, Message&& message) {
  const std::optional<Envelope> envelope = envelope_of(message);
  if (!envelope || envelope->kind > Kind::cancel) return connection.abort();
  if (server_->is_closed()) return;
  envelope->kind == Kind::request ? begin(*envelope, std::move(message)) : cancel(envelope->call);
}

void Session::begin(const Envelope& envelope, Message&& message) {
  std::string spare;
  const std::string_view name = text_of(message, envelope, spare);
  if (last_method_ == nullptr || last_method_->descriptor->full_name() != name) last_method_ = server_->find(name);

  std::unique_lock lock(mutex_);
  if (!unsent_.empty()) connection_.pause();  // a client that reads no replies gets to send no more requests
  if (last_method_ == nullptr)
    return send(error_reply(Kind::refusal, envelope.call, Errc::no_such_method,
                            "the server has no method " + std::string(name)));
  if (calls_.size() == server_->max_calls || bytes_ >= server_->max_bytes)
    return send(error_reply(Kind::refusal, envelope.call, Errc::would_block,
                            "the server has max_calls or max_bytes of unfinished calls of this connection"));
  if (spare_calls_.empty()) spare_calls_.push_back(std::make_unique<Call>());
  Call& call = *spare_calls_.back().release();
  spare_calls_.pop_back();
  call.id = envelope.call;
  bytes_ += call.request_bytes = message.size();
  call.controller.state_.is_cancelled = !connection_;
  if (envelope.timeout_ms != 0)
    call.controller.state_.deadline = rpc::Controller::Clock::now() + std::chrono::milliseconds(envelope.timeout_ms);
  calls_.insert(call);
  lock.unlock();

  call.session = shared_from_this();
  call.envelope = envelope;
  call.arrived = std::move(message);
  if (std::exchange(call.method, last_method_) != last_method_) call.request.reset();
  if (!server_->executor) return serve(call);
  server_->executor([ticket = std::make_shared<Ticket>(call)] { ticket->redeem(); });
}

void Session::serve(Call& call) {
  const auto [service, descriptor] = *call.method;
  if (!call.request) {
    call.request.reset(service->GetRequestPrototype(descriptor).New());
    call.response.reset(service->GetResponsePrototype(descriptor).New());
  }
  if (!read_body(std::exchange(call.arrived, {}), call.envelope, *call.request))
    return refuse(call, Errc::protocol_error, "the request is no " + call.request->GetTypeName());
  service->CallMethod(descriptor, &call.controller, call.request.get(), call.response.get(), &call);
}

void Session::refuse(Call& call, Errc code, std::string_view reason) {
  const std::shared_ptr<Session> session = std::move(call.session);
  call.arrived = {};
  session->finish(call, error_reply(Kind::refusal, call.id, code, reason));
}

void Session::Call::Run() {
  const std::shared_ptr<Session> last_use = std::move(session);
  last_use->finish(*this, reply_to(*this));
}

Message Session::reply_to(const Call& call) try {
  if (call.controller.Failed())
    return error_reply(Kind::failure, call.id, Errc::call_failed, call.controller.ErrorText());
  return seal({.kind = Kind::reply, .call = call.id}, {}, call.response.get());
} catch (const Error& error) {
  return error_reply(Kind::failure, call.id, Errc::call_failed,
                     std::string("the reply cannot be sent: ") + error.what());
}

void Session::finish(Call& call, Message&& reply) {
  std::unique_ptr<Call> owned(&call);
  const bool is_kept = std::max(call.request_bytes, reply.size()) <= kLargestSpareCall;
  std::unique_lock lock(mutex_);
  send(std::move(reply));
  calls_.erase(calls_.iterator_to(call));
  bytes_ -= call.request_bytes;
  if (call.is_being_told) return static_cast<void>(owned.release());
  // Nobody else can reach the controller now.
  google::protobuf::Closure* on_cancel = call.controller.state_.on_cancel;
  if (on_cancel == nullptr && is_kept && spare_calls_.size() < kMostSpareCalls) {
    call.controller.state_ = {};
    if (call.response) call.response->Clear();
    spare_calls_.push_back(std::move(owned));
  }
  lock.unlock();
  if (on_cancel != nullptr) on_cancel->Run();
}

void Session::send(Message&& reply) {
  const std::error_code refusal = unsent_.empty() ? connection_.send(std::move(reply)) : Errc::would_block;
  if (!refusal) return;
  // NOLINTBEGIN(bugprone-use-after-move): a refused message is left as it was
  if (refusal == Errc::would_block) {
    bytes_ += reply.size();
    return unsent_.push(std::move(reply));
  }
  if (refusal != Errc::message_too_large) return;
  const Envelope envelope = *envelope_of(reply);
  // NOLINTEND(bugprone-use-after-move)
  if (envelope.code == static_cast<std::uint8_t>(Errc::message_too_large)) return connection_.abort();
  send(error_reply(Kind::failure, envelope.call, Errc::message_too_large,
                   "the reply is above either side's max_message_size"));
}

void Session::on_writable(const Connection& connection) {
  const std::lock_guard lock(mutex_);
  for (Ring<Message> waiting = std::move(unsent_); !waiting.empty(); waiting.pop()) {
    bytes_ -= waiting.front().size();
    send(std::move(waiting.front()));
  }
  if (unsent_.empty()) connection.resume();
}

// Nothing stands for all.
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
    call.is_being_told = true;
  }
  lock.unlock();
  for (const auto& [call, callback] : callbacks) {
    callback->Run();
    const std::lock_guard again(mutex_);
    call->is_being_told = false;
    if (!call->is_linked()) delete call;  // it has finished meanwhile
  }
}

}  // namespace cqpoll::detail
