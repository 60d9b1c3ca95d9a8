#pragma once

// This header is private. A batch cannot end when it is told to, but only once no device has its memory. So it belongs
// to no I/O object, and waits by itself.
#include "cqpoll/detail/asio_operation.h"

namespace cqpoll::detail {

class BatchAction final : public Action {
 public:
  BatchAction(Connection connection, Access access, std::string_view key, const Memory& memory, Batch&& batch)
      : Action(Direction::in),
        connection_(std::move(connection)),
        access_(access),
        key_(key),
        memory_(&memory),
        batch_(std::move(batch)) {}

  bool attempt(Monitor& monitor) override;

  template <class Token>
  static auto launch(const boost::asio::any_io_executor& executor, BatchAction&& action, Token&& token) {
    return boost::asio::async_initiate<Token, void(boost::system::error_code)>(Initiation{executor}, token,
                                                                               std::move(action));
  }

 private:
  // Some bytes may have been moved, so only a terminal cancellation is honoured.
  struct CancellationHandler {
    explicit CancellationHandler(std::stop_source source) : cancel(std::move(source)) {}
    void operator()(boost::asio::cancellation_type type) {
      if (!!(type & boost::asio::cancellation_type::terminal)) cancel.request_stop();
    }

    std::stop_source cancel;
  };

  struct Initiation {
    using executor_type = boost::asio::any_io_executor;
    executor_type get_executor() const noexcept { return executor; }

    template <class Handler>
    void operator()(Handler handler, BatchAction action) const {
      std::stop_source cancel;
      auto slot = boost::asio::get_associated_cancellation_slot(handler);
      if (slot.is_connected()) slot.template emplace<CancellationHandler>(cancel);
      start(HandlerOperation<BatchAction, Handler>::make(std::move(action), std::move(handler)), executor,
            std::move(cancel));
    }

    executor_type executor;
  };

  // Takes the operation, whose action must be of this class.
  static void start(AsyncOperation& operation, const boost::asio::any_io_executor& executor, std::stop_source cancel);

  Connection connection_;  // until the batch has started
  Access access_;
  std::string key_;
  const Memory* memory_;
  Batch batch_;
  std::shared_ptr<PendingOperations> pending_;  // it holds this action's operation, until that ends or is abandoned
};

}  // namespace cqpoll::detail
