#include "cqpoll/detail/asio_operation.h"
#include "transport/adapters/asio/error_codes.h"
#include "transport/adapters/asio/pending_operations.h"

namespace cqpoll::detail {

// `other` keeps its executor and its transport, because it may be opened again.
IoObject::IoObject(executor_type executor, IoObject&& other) noexcept
    : executor_(std::move(executor)),
      transport_(other.transport_),
      pending_(std::move(other.pending_)),
      deadline_(other.deadline_) {}

IoObject& IoObject::operator=(IoObject&& other) noexcept {
  pending_ = std::move(other.pending_);
  executor_ = other.executor_;
  transport_ = other.transport_;
  deadline_ = other.deadline_;
  return *this;
}

bool IoObject::is_open() const noexcept { return pending_ && !pending_->has_timed_out(); }

void IoObject::cancel() noexcept {  // NOLINT(bugprone-exception-escape): see PendingOperations
  if (pending_) pending_->cancel(nullptr);
}

void IoObject::cancel(boost::system::error_code& error) noexcept {  // NOLINT(bugprone-exception-escape)
  error = {};
  cancel();
}

// A forked child does not destroy the operations' owner, but they must not keep the child's context running.
void IoObject::close() noexcept {  // NOLINT(bugprone-exception-escape): see PendingOperations
  if (pending_ && monitor() == nullptr) cancel();
  pending_.reset();
}

void IoObject::close(boost::system::error_code& error) noexcept {  // NOLINT(bugprone-exception-escape)
  error = {};
  close();
}

Monitor* IoObject::monitor() const {
  return is_open() && !pending_->monitor().is_inherited() ? &pending_->monitor() : nullptr;
}

boost::system::error_code IoObject::refusal() const {
  if (!is_open()) return boost::asio::error::bad_descriptor;
  return monitor() == nullptr ? as_socket_error(Errc::forked) : boost::system::error_code();
}

void IoObject::open(std::shared_ptr<Monitor> monitor) {
  pending_ = make_uninherited<PendingOperations>(std::move(monitor), executor_);
}

void IoObject::perform(Action& action, boost::system::error_code* error) {
  if (PollerHandle::is_any_current()) action.error = make_error_code(Errc::would_deadlock);
  if (!action.error) action.begin(*this);
  if (!action.error) action.error = refusal();
  if (!action.error) pending_->perform(action);
  if (error != nullptr) {
    *error = action.error;
  } else if (action.error) {
    throw boost::system::system_error(action.error);
  }
}

void IoObject::start(AsyncOperation& operation) {
  boost::system::error_code& error = operation.action().error;
  if (!error) error = refusal();
  if (error) {
    PendingOperations::post(OperationPtr(&operation), executor_);
  } else {
    pending_->start(OperationPtr(&operation), executor_, deadline_);
  }
}

void IoObject::CancellationHandler::operator()(boost::asio::cancellation_type type) const {
  if (type == boost::asio::cancellation_type::none) return;
  if (const auto operations = pending.lock()) operations->cancel(this);
}

}  // namespace cqpoll::detail
