#pragma once

#include <new>
#include <system_error>
#include <utility>

#include "cqpoll/error.h"

// Running out of memory ends a connection, and never the process. So the code that ends a connection must get through
// without memory, and these helpers are for that code. Any thread may call them.
namespace cqpoll::detail {

// Copying the result allocates nothing.
inline const Error& out_of_memory() {
  static const Error* const error =
      new Error(std::make_error_code(std::errc::not_enough_memory), "the process is out of memory");
  return *error;
}

// Only the first out_of_memory() and the first empty Error allocate, so this makes both while there is memory.
inline void prepare_for_out_of_memory() {
  const Error none;
  out_of_memory();
}

// Returns the Error that `make` returns, or out_of_memory() if there is no memory for that Error's text.
template <class Make>
Error make_error(Make make) noexcept try {
  return make();
} catch (const std::bad_alloc&) {
  return out_of_memory();
}

// For a step that may be left out, or tried again later. Returns false if memory ran out.
template <class Step>
bool unless_out_of_memory(Step step) noexcept try {
  step();
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

// Posts to a poller or to a blocking pool. Returns false if the task was refused or memory ran out.
template <class Target, class Action>
bool try_post(const Target& target, Action&& action) noexcept try {
  return !target.post(std::forward<Action>(action));
} catch (const std::bad_alloc&) {
  return false;
}

}  // namespace cqpoll::detail
