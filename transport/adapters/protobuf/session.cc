// A session's connection, and which of its requests become calls.
#include "transport/adapters/protobuf/session.h"

#include <new>
#include <tuple>
#include <utility>

#include "transport/adapters/protobuf/method_numbers.h"

namespace cqpoll::detail {
namespace {

std::size_t footprint_of(const rpc::Metadata& metadata) {
  constexpr std::size_t kBytesOfNode = 4 * sizeof(void*) + sizeof(rpc::Metadata::value_type);
  std::size_t bytes = 0;
  for (const auto& [key, value] : metadata) bytes += kBytesOfNode + key.size() + value.size();
  return bytes;
}

}  // namespace

Session::Session(std::shared_ptr<Dispatcher> dispatcher, const Connection& connection)
    : Session(std::move(dispatcher), connection, connection.info()) {}

Session::Session(std::shared_ptr<Dispatcher> dispatcher, const Connection& connection, ConnectionInfo info)
    : dispatcher_(std::move(dispatcher)),
      codec_(Codec::of(info)),
      max_message_size_(info.max_message_size),
      peer_address_(connection.peer_address()),
      peer_data_(std::move(info.peer_data)),
      replies_(connection, dispatcher_->load) {
  spare_calls_.reserve(kMaxSpareCalls);
}

// on_release is called however the connection ends.
Handlers Session::handlers() {
  Handlers handlers{.on_message = [this](Connection& peer, Message message) { on_message(peer, std::move(message)); },
                    .on_writable = [this](Connection& peer) { on_writable(peer); },
                    .on_release = [self = shared_from_this()] { self->on_release(); }};
  const std::lock_guard lock(mutex_);
  self_ = shared_from_this();
  return handlers;
}

void Session::on_release() noexcept {
  close();
  const std::lock_guard lock(mutex_);
  has_ended_ = true;
  if (calls_.empty()) self_.reset();  // the handler has a share too
}

void Session::close() noexcept {
  std::unique_lock lock(mutex_);
  while (!deferred_.empty()) {
    Call& call = deferred_.front();
    deferred_.pop_front();
    lock.unlock();
    refuse(call, kStopping);
    lock.lock();
  }
  const ReplyQueue::Leftovers leftovers = replies_.close();
  lock.unlock();
  cancel_all();
}

// If this side closed first, a request on its way would get no answer, and its client could not know that it never ran.
// So a client that was told closes, once it has all its answers. Any other gets a moment to run into a refusal.
void Session::advance_drain(Clock::time_point now, Remaining& remaining) noexcept {
  const std::lock_guard lock(mutex_);
  const Connection& connection = replies_.connection();
  remaining.calls += calls_.size();
  if (!connection) return;
  ++remaining.connections;
  if (drain_ == Drain::not_begun || !calls_.empty() || !replies_.empty()) last_busy_ = now;
  if (drain_ == Drain::not_begun) {
    drain_ = Drain::client_cannot_be_told;
    try {
      std::optional<Message> notice = codec_.encode_drain_notice();
      if (notice && !connection.send_beyond_limit(std::move(*notice))) drain_ = Drain::client_was_told;
    } catch (const std::bad_alloc&) {
      return;
    }
  }
  if (drain_ == Drain::client_cannot_be_told && now - last_busy_ >= kDrainGrace) connection.close();
}

void Session::on_message(const Connection& connection, Message&& message) {
  Header header;
  const bool is_valid = codec_.decode(message, header, text_storage_);
  if (is_valid && header.kind == Header::Kind::request && find_method(header)) {
    on_request(header, std::move(message));
  } else if (is_valid && header.kind == Header::Kind::cancel) {
    cancel(header.call);
  } else if (!is_valid || header.kind != Header::Kind::method_number || !add_method_number(header)) {
    connection.abort();
  }
}

// Returns false unless the number is the next one, and within the limits.
bool Session::add_method_number(const Header& header) {
  if (header.method_number != numbered_methods_.size() + 1 || header.method_number > MethodNumbers::kMostMethods ||
      header.text.size() > MethodNumbers::kLongestName) {
    return false;
  }
  numbered_methods_.emplace_back(header.text, dispatcher_->methods.find(header.text, false));
  return true;
}

// Sets `last_method_`, to null if the server has no such method. Returns false for a number that stands for nothing.
bool Session::find_method(Header& header) {
  if (header.method_number > numbered_methods_.size()) return false;
  if (header.method_number != 0) {
    std::tie(header.text, last_method_) = numbered_methods_[header.method_number - 1];
  } else if (last_method_ == nullptr || last_method_->descriptor->full_name() != header.text) {
    last_method_ = dispatcher_->methods.find(header.text, codec_.has_short_names());
  }
  return true;
}

void Session::on_request(Header& header, Message&& message) {
  std::unique_lock lock(mutex_);
  // If the client is not reading its replies, stop it from sending more requests. on_writable() resumes.
  if (replies_.has_ordinary_replies()) replies_.connection().pause();
  if (std::optional<Failure> refusal = try_admit(header)) [[unlikely]] {
    const bool names_method = refusal->text.empty();
    const std::string text = names_method ? "the server has no method " + std::string(header.text) : std::string();
    if (names_method) refusal->text = text;
    MethodCounters& counters =
        last_method_ != nullptr ? last_method_->counters : dispatcher_->methods.counters_of_unknown_methods();
    if (header.call != kProbeId) counters.count_refusal(refusal->status);
    replies_.send(codec_.encode_failure(header.call, *refusal));
    return;
  }
  Call* call = nullptr;
  try {
    call = &add_call(header, message);
  } catch (const std::bad_alloc&) {
    dispatcher_->load.remove_call();
    throw;
  }
  lock.unlock();

  if (dispatcher_->executor) {
    execute(*call);
  } else {
    run_handler(*call);
  }
}

// Needs the lock. Unless it returns a refusal, the call counts against the server's load. A refusal for an unknown
// method has no text yet.
std::optional<Failure> Session::try_admit(const Header& header) {
  if (const Dispatcher::Phase phase = dispatcher_->phase(); phase != Dispatcher::Phase::serving) {
    return phase == Dispatcher::Phase::draining ? Failure{Status::draining, "the server is draining"} : kStopping;
  }
  if (last_method_ == nullptr)
    return Failure{dispatcher_->methods.what_is_missing(header.text, codec_.has_short_names())};
  if (header.unsupported != nullptr) return Failure{Status::bad_request, header.unsupported};
  if (calls_.size() == dispatcher_->max_calls || request_bytes_ + replies_.bytes() >= dispatcher_->max_bytes) {
    return Failure{Status::connection_full,
                   "the server has max_calls or max_bytes of unfinished calls of this connection"};
  }
  if (!dispatcher_->load.try_add_call()) {
    return Failure{Status::overloaded, "the server has max_total_calls or max_total_bytes of unfinished calls"};
  }
  return std::nullopt;
}

// Needs the lock. Takes the message and the header's metadata.
Session::Call& Session::add_call(Header& header, Message& message) {
  if (request_bytes_ + replies_.bytes() >= dispatcher_->max_bytes / 4) message.shrink_to_fit();
  if (spare_calls_.empty()) spare_calls_.push_back(std::make_unique<Call>());
  Call& call = *spare_calls_.back().release();
  spare_calls_.pop_back();
  call.session = this;
  call.id = header.call;
  call.arrival = Clock::now();
  call.request_bytes = sizeof(Call) + message.footprint() + footprint_of(header.metadata);
  call.body = header.body;
  call.encoded_request = std::move(message);
  // A reused call keeps its protobufs only for the same method. Otherwise run_handler() makes both anew.
  if (call.method != last_method_) call.request.reset();
  call.method = last_method_;

  rpc::Controller& controller = call.controller;
  controller.peer_address_ = peer_address_;
  controller.peer_data_ = peer_data_;
  if (!header.metadata.empty()) controller.request_metadata_ = std::move(header.metadata);
  if (header.timeout_ms != 0) controller.deadline_ = call.arrival + std::chrono::milliseconds(header.timeout_ms);
  if (!replies_.connection()) controller.is_cancelled_.store(true);  // another thread has closed the session

  request_bytes_ += call.request_bytes;
  dispatcher_->load.add_bytes(call.request_bytes);
  calls_.insert(call);
  return call;
}

void Session::on_writable(const Connection& connection) {
  std::unique_lock lock(mutex_);
  replies_.send_waiting();
  if (!replies_.has_ordinary_replies()) connection.resume();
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
    call.controller.is_cancelled_.store(true);
    if (call.controller.on_cancel_ == nullptr) continue;
    call.running_on_cancel = std::exchange(call.controller.on_cancel_, nullptr);
    with_callback.push_back(call);
  }
  while (!with_callback.empty()) {
    Call* call = &with_callback.front();
    with_callback.pop_front();
    lock.unlock();
    call->running_on_cancel->Run();
    lock.lock();
    call->running_on_cancel = nullptr;
    if (call->set_base_hook::is_linked()) continue;
    // The call finished while its callback ran.
    lock.unlock();
    delete call;
    lock.lock();
  }
}

}  // namespace cqpoll::detail
