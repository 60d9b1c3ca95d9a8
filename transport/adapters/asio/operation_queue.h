#pragma once

#include "cqpoll/detail/asio_operation.h"

namespace cqpoll::detail {

struct AbandonOperation {
  void operator()(AsyncOperation* operation) const noexcept { operation->abandon(); }
};
using OperationPtr = std::unique_ptr<AsyncOperation, AbandonOperation>;

// First in, first out. It abandons those that are left in it.
class OperationQueue {
 public:
  OperationQueue() = default;
  OperationQueue(const OperationQueue&) = delete;
  ~OperationQueue() {
    while (!empty()) pop();
  }

  bool empty() const { return first_ == nullptr; }
  AsyncOperation& front() const { return *first_; }
  void push(OperationPtr operation) {
    operation->next = nullptr;
    *end_ = operation.release();
    end_ = &(*end_)->next;
  }
  OperationPtr pop() {
    OperationPtr operation(std::exchange(first_, first_->next));
    if (empty()) end_ = &first_;
    return operation;
  }

 private:
  AsyncOperation* first_ = nullptr;
  AsyncOperation** end_ = &first_;
};

}  // namespace cqpoll::detail
