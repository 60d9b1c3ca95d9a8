// How a session's call runs its handler, and is answered.
#include <algorithm>
#include <new>
#include <utility>

#include "transport/adapters/protobuf/session.h"

namespace cqpoll::detail {
namespace {

// The call whose handler this thread is running. It may have been deleted already, so it may only be compared.
constinit thread_local const void* running_call = nullptr;

}  // namespace

void Session::run_handler(Call& call) {
  google::protobuf::Service& service = *call.method->service;
  const google::protobuf::MethodDescriptor* descriptor = call.method->descriptor;
  try {
    if (!call.request) {
      call.response.reset(service.GetResponsePrototype(descriptor).New());
      call.request.reset(service.GetRequestPrototype(descriptor).New());
    }
    if (!read_body(call.encoded_request, call.body, *call.request)) {
      refuse(call, {Status::bad_request, "the request is no " + std::string(call.request->GetTypeName())});
      return;
    }
  } catch (const std::bad_alloc&) {
    refuse(call, kOutOfMemory);
    return;
  }
  // The receive buffers that the attachment does not need are free before the handler runs.
  if (call.encoded_request.size() != call.body.end()) {
    call.encoded_request.drop_front(call.body.end());
    call.controller.request_attachment_ = std::move(call.encoded_request);
  }
  call.encoded_request = {};
  const void* const outer = std::exchange(running_call, &call);
  service.CallMethod(descriptor, &call.controller, call.request.get(), call.response.get(), &call);
  running_call = outer;
}

Session::Answer Session::answer_for(const Call& call, const Failure& failure) const {
  return {codec_.encode_failure(call.id, failure), failure.status};
}

Session::Answer Session::answer_of_handler(Call& call) const try {
  rpc::Controller& controller = call.controller;
  const rpc::Metadata* metadata = unless_empty(controller.response_metadata_);
  if (controller.Failed()) [[unlikely]] {
    return answer_for(call, {Status::failed, controller.ErrorText(), controller.application_code(), metadata});
  }
  const Contents contents{*call.response, metadata, unless_empty(controller.response_attachment_)};
  return {codec_.encode_reply(call.id, contents), Status::ok, stream_for_attachment(contents.attachment_size())};
} catch (const Error& error) {
  return answer_for(call, {Status::failed, std::string("the reply cannot be sent: ") + error.what()});
}

// Needs the lock. Returns the failure that has to go in place of the answer, or null. A handler does not begin while
// there are too many replies, which leaves the calls whose handlers have returned.
const Failure* Session::why_not_sent(const Call& call, const Answer& answer) const {
  static constexpr Failure kTooLarge{Status::reply_too_large, "the reply is above either side's max_message_size"};
  static constexpr Failure kUnread{Status::replies_unread,
                                   "the server has max_bytes of replies that the client has not read"};
  constexpr std::size_t kShortReply = 128;  // a failure would take as much memory
  if (is_refusal(answer.status)) return nullptr;
  if (answer.message.size() > max_message_size_) return &kTooLarge;
  return has_too_many_replies() && running_call != &call && answer.message.size() > kShortReply ? &kUnread : nullptr;
}

// Sends the answer, and deletes the call or keeps it for reuse. If there is no memory for the answer, the client can
// only be told by the end of the connection. The session may be gone afterwards.
template <class MakeAnswer>
void Session::finish(Call& call, const MakeAnswer& make_answer) noexcept {
  if (dispatcher_->is_inherited()) return;
  std::shared_ptr<Session> last_share;
  // These three are dropped without the lock, because releasing an attachment may run the application's code.
  std::unique_ptr<Call> owned(&call);
  Answer answer = [&]() -> Answer {
    try {
      return make_answer();
    } catch (const std::exception&) {
      return {.status = Status::out_of_memory};
    }
  }();
  Message replaced;
  rpc::Controller& controller = call.controller;
  if (!controller.request_attachment_.empty()) controller.request_attachment_ = {};
  if (!controller.response_attachment_.empty()) controller.response_attachment_ = {};
  const bool is_small =
      !answer.message.empty() && std::max(call.request_bytes, answer.message.size()) <= kMaxSpareCallBytes;
  // The client may make its next call as soon as it has the answer, so this call must have stopped counting by then.
  dispatcher_->load.remove_call();
  dispatcher_->load.remove_bytes(call.request_bytes);

  std::unique_lock lock(mutex_);
  try {
    if (const Failure* failure = why_not_sent(call, answer)) [[unlikely]] {
      replaced = std::move(answer.message);
      answer = answer_for(call, *failure);
    }
    answer.message.empty() ? replies_.connection().abort() : replies_.send(std::move(answer.message), answer.stream);
  } catch (const std::exception&) {
    replies_.connection().abort();
  }

  // All of this is done while the answer is on its way.
  if (is_refusal(answer.status)) {
    call.method->counters.count_refusal(answer.status);
  } else {
    call.method->counters.count_call(answer.status, Clock::now() - call.arrival);
  }
  calls_.erase(calls_.iterator_to(call));
  request_bytes_ -= call.request_bytes;
  if (has_ended_ && calls_.empty()) last_share = std::move(self_);
  if (call.running_on_cancel != nullptr) {
    static_cast<void>(owned.release());  // cancel() deletes the call when the callback has returned
    return;
  }
  // No other thread can reach the controller now, so the controller's lock is not needed.
  google::protobuf::Closure* on_cancel = controller.on_cancel_;
  if (on_cancel == nullptr && is_small && spare_calls_.size() < kMaxSpareCalls) {
    controller.Reset();
    controller.deadline_.reset();
    if (call.response) call.response->Clear();
    spare_calls_.push_back(std::move(owned));
  }
  if (on_cancel != nullptr && !last_share) last_share = self_;  // the callback may ask for the caller's address
  lock.unlock();
  if (on_cancel != nullptr) on_cancel->Run();
}

// Finishes a call whose handler has not run.
void Session::refuse(Call& call, const Failure& refusal) noexcept {
  call.encoded_request = {};
  call.session->finish(call, [&] { return call.session->answer_for(call, refusal); });
}

void Session::Call::Run() {
  session->finish(*this, [this] { return session->answer_of_handler(*this); });
}

}  // namespace cqpoll::detail
