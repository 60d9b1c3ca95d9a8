#pragma once

#include <cerrno>
#include <memory>

#include "cqpoll/error.h"
#include "runtime/out_of_memory.h"
#include "transport/backends/rdma/library_calls.h"

namespace cqpoll::detail {

template <class Object, auto destroy>
using UrmaHandle = std::unique_ptr<Object, nic::Destroy<destroy>>;

// Makes errors in the category of the code that loaded the module. The module cannot call error_category(), because
// that function is not linked into the module.
class UrmaErrors {
 public:
  explicit UrmaErrors(const std::error_category& category) : category_(category) { prepare_for_out_of_memory(); }

  Error make(Errc code, std::string line) const { return {{static_cast<int>(code), category_}, std::move(line)}; }

  Error of_call(const char* call, int error, std::size_t bytes = 0) const {
    return make(Errc::device_failure, nic::describe_failure(call, error, bytes));
  }

  // Returns the object that `create` makes, and throws Error if it is null. errno is cleared first, because liburma
  // does not always set errno when it fails.
  template <class Create>
  auto made_by(const char* call, Create create, std::size_t bytes = 0) const {
    errno = 0;
    auto* object = create();
    if (object == nullptr) throw of_call(call, errno, bytes);
    return object;
  }

 private:
  const std::error_category& category_;
};

}  // namespace cqpoll::detail
