#include "cqpoll/detail/asio_batch.h"
#include "transport/adapters/asio/error_codes.h"
#include "transport/adapters/asio/pending_operations.h"
#include "transport/adapters/stream/inherited.h"

namespace cqpoll::detail {
namespace {

// The batch's `done` owns it too, so it may outlive the execution context.
class BatchMonitor final : public Monitor {
 public:
  BatchMonitor(std::stop_source cancel, const std::stop_token& users_token)
      : cancel_(std::move(cancel)), on_users_cancel_(users_token, [this] { cancel_.request_stop(); }) {}

  std::stop_token token() const { return cancel_.get_token(); }
  const std::optional<std::error_code>& outcome() const { return outcome_; }
  // Call it without the lock.
  void on_done(std::error_code outcome) {
    Lock held = lock();
    outcome_ = outcome;
    notify_change(std::move(held));
  }
  void close(Lock lock) override {
    lock.unlock();
    cancel_.request_stop();
  }

 private:
  std::stop_source cancel_;
  std::stop_callback<std::function<void()>> on_users_cancel_;
  std::optional<std::error_code> outcome_;
};

}  // namespace

bool BatchAction::attempt(Monitor& monitor) {
  const std::optional<std::error_code>& outcome = static_cast<BatchMonitor&>(monitor).outcome();
  if (!outcome) return false;
  if (*outcome) error = *outcome == Errc::cancelled ? boost::asio::error::operation_aborted : as_socket_error(*outcome);
  return true;
}

// The operation is queued first, so that nothing can throw once the devices have the memory.
void BatchAction::start(AsyncOperation& operation, const boost::asio::any_io_executor& executor,
                        std::stop_source cancel) {
  OperationPtr owned(&operation);
  auto& action = static_cast<BatchAction&>(operation.action());
  const auto monitor = make_uninherited<BatchMonitor>(std::move(cancel), action.batch_.cancel);
  const Connection connection = std::move(action.connection_);
  const auto call = action.access_ == Access::read ? &Connection::read_batch : &Connection::write_batch;
  const std::string key = std::move(action.key_);
  const Memory& memory = *action.memory_;
  Batch batch = std::move(action.batch_);
  batch.cancel = monitor->token();
  batch.beyond_limit = true;

  const auto pending = action.pending_ = make_uninherited<PendingOperations>(monitor, executor);
  pending->start(std::move(owned), executor, Monitor::Deadline::max());
  std::error_code refusal;
  try {
    refusal = (connection.*call)(key, memory, std::move(batch),
                                 [monitor](const Error& error) { monitor->on_done(error.code()); });
  } catch (const std::bad_alloc&) {
    refusal = std::make_error_code(std::errc::not_enough_memory);
  }
  if (refusal) monitor->on_done(refusal);
}

}  // namespace cqpoll::detail
