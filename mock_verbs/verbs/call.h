#pragma once

#include <cerrno>
#include <mutex>
#include <new>
#include <system_error>
#include <type_traits>

#include "mock_verbs/verbs/objects.h"

namespace cqpoll::mock::verbs {

// Runs `body` and lets no exception out. Returns 0, or the error, which is also left in errno.
template <class Body>
int guarded(Body body) noexcept {
  try {
    body();
    return 0;
  } catch (const std::system_error& error) {
    return errno = error.code().value();
  } catch (const std::bad_alloc&) {
    return errno = ENOMEM;
  }
}

// A call on the control path: `body(opened)` runs with the control lock held.
template <class Body>
int control(ibv_context* context, Body body) noexcept {
  return guarded([&] {
    Opened& opened = own(context);
    Node& node = opened.engine->node();
    if (node.is_inherited()) refuse(EIO, "the device was opened before a fork; open it again in the child");
    const std::lock_guard lock(node.control());
    body(opened);
  });
}

// The same for a call that returns an object, or null.
template <class Body>
auto create(ibv_context* context, Body body) noexcept {
  std::invoke_result_t<Body, Opened&> made = nullptr;
  control(context, [&](Opened& opened) { made = body(opened); });
  return made;
}

inline void require(bool holds, int error, const char* rule) {
  if (!holds) refuse(error, rule);
}

// The last step of a destroy, taken without the control lock: like libibverbs, it blocks until every event that the
// program has read about `subject` is acknowledged.
void await_acknowledgements(EventQueue& events, void* subject);

}  // namespace cqpoll::mock::verbs
