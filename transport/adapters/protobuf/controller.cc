#include "cqpoll/protobuf.h"
#include "transport/adapters/protobuf/client_core.h"

namespace cqpoll::rpc {

// The attachments go without the lock, because releasing one may run the application's code.
void Controller::Reset() {
  if (!request_attachment_.empty()) request_attachment_ = {};
  if (!response_attachment_.empty()) response_attachment_ = {};
  if (!request_metadata_.empty()) request_metadata_.clear();
  if (!response_metadata_.empty()) response_metadata_.clear();
  // Relaxed: whoever uses the controller for its next call is ordered after this function.
  is_cancelled_.store(false, std::memory_order_relaxed);
  may_have_run_.store(false, std::memory_order_relaxed);
  timeout_.store(kNoTimeout, std::memory_order_relaxed);
  call_.store(kNoCall, std::memory_order_relaxed);
  if (!has_failed_.load()) return;
  const std::lock_guard lock(mutex_);
  has_failed_.store(false);
  error_.reset();
  application_code_ = 0;
}

// Relaxed: it has to come before the call, which orders it.
void Controller::set_timeout(std::chrono::milliseconds timeout) {
  timeout_.store(std::max(timeout, std::chrono::milliseconds(-1)), std::memory_order_relaxed);
}

void Controller::StartCancel() {
  std::unique_lock lock(mutex_);
  is_cancelled_.store(true);
  const std::uint64_t call = call_.load();
  const std::shared_ptr<detail::ClientCore> client = call != kNoCall ? client_.lock() : nullptr;
  lock.unlock();  // cancel() takes this lock to store the error
  if (client) client->cancel(call);
}

std::string Controller::ErrorText() const {
  const Error failure = error();
  return failure ? failure.what() : "";
}

Error Controller::error() const {
  const std::lock_guard lock(mutex_);
  return error_.value_or(Error());
}

std::int32_t Controller::application_code() const {
  const std::lock_guard lock(mutex_);
  return application_code_;
}

void Controller::fail(std::int32_t application_code, const std::string& reason) {
  const Error error(Errc::call_failed, reason);
  const std::lock_guard lock(mutex_);
  set_error(error, application_code);
}

void Controller::set_error(const Error& error, std::int32_t application_code) {
  error_ = error;
  application_code_ = application_code;
  has_failed_.store(true);
}

bool Controller::IsCanceled() const {
  const std::lock_guard lock(mutex_);
  return is_cancelled_.load() || (deadline_ && Clock::now() >= *deadline_);
}

void Controller::NotifyOnCancel(google::protobuf::Closure* callback) {
  std::unique_lock lock(mutex_);
  if (!is_cancelled_.load()) {
    on_cancel_ = callback;
    return;
  }
  on_cancel_ = nullptr;
  lock.unlock();
  callback->Run();
}

std::optional<Controller::Clock::time_point> Controller::deadline() const {
  const std::lock_guard lock(mutex_);
  return deadline_;
}

}  // namespace cqpoll::rpc
