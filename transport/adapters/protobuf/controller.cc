#include "cqpoll/protobuf.h"
#include "transport/adapters/protobuf/client_core.h"

namespace cqpoll::rpc {

void Controller::Reset() {
  const std::lock_guard lock(mutex_);
  state_ = {};
}

void Controller::set_timeout(std::chrono::milliseconds timeout) {
  const std::lock_guard lock(mutex_);
  state_.timeout = timeout;
}

void Controller::StartCancel() {
  std::unique_lock lock(mutex_);
  state_.is_cancelled = true;
  const std::shared_ptr<detail::ClientCore> client = state_.client.lock();
  const std::uint64_t call = state_.call;
  lock.unlock();  // cancel() takes this lock to store the error
  if (client) client->cancel(call);
}

std::string Controller::ErrorText() const {
  const Error failure = error();
  return failure ? failure.what() : "";
}

Error Controller::error() const {
  const std::lock_guard lock(mutex_);
  return state_.error.value_or(Error());
}

bool Controller::Failed() const {
  const std::lock_guard lock(mutex_);
  return state_.error.has_value();
}

bool Controller::may_have_run() const {
  const std::lock_guard lock(mutex_);
  return state_.may_have_run;
}

void Controller::SetFailed(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  state_.error = Error(Errc::call_failed, reason);
}

bool Controller::IsCanceled() const {
  const std::lock_guard lock(mutex_);
  return state_.is_cancelled || (state_.deadline && Clock::now() >= *state_.deadline);
}

void Controller::NotifyOnCancel(google::protobuf::Closure* callback) {
  std::unique_lock lock(mutex_);
  if (!state_.is_cancelled) {
    state_.on_cancel = callback;
    return;
  }
  state_.on_cancel = nullptr;
  lock.unlock();
  callback->Run();
}

std::optional<Controller::Clock::time_point> Controller::deadline() const {
  const std::lock_guard lock(mutex_);
  return state_.deadline;
}

}  // namespace cqpoll::rpc
