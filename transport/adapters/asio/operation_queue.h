#pragma once

#include <memory>

#include "cqpoll/detail/asio_operation.h"

namespace cqpoll::detail {

struct AbandonOperation {
  void operator()(AsyncOperation* operation) const noexcept { operation->abandon(); }
};
// Owns an operation. Destroying the pointer destroys the operation's handler without calling it.
using OperationPtr = std::unique_ptr<AsyncOperation, AbandonOperation>;

// An intrusive first-in, first-out queue that owns its operations. The destructor abandons the operations that remain.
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
    OperationPtr operation(first_);
    first_ = operation->next;
    if (empty()) end_ = &first_;
    return operation;
  }

 private:
  AsyncOperation* first_ = nullptr;
  AsyncOperation** end_ = &first_;  // the null pointer that push() overwrites
};

}  // namespace cqpoll::detail
