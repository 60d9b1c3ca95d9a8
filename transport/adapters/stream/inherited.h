#pragma once

#include <memory>
#include <utility>

#include "cqpoll/process.h"

// A forked child must not destroy an adapter's state. The fork may have copied it in mid-change, with its lock held and
// with waiters on its condition variable, and its destructor may touch what the child shares with the parent.
namespace cqpoll::detail {

// Keeps `object` reachable, because a leak checker's report would change the exit status. Any thread may call.
void keep_for_ever(const void* object) noexcept;

// Like make_shared, but the object is destroyed only in the process that made it.
template <class T, class... Arguments>
std::shared_ptr<T> make_uninherited(Arguments&&... arguments) {
  const auto destroy = [generation = ForkGeneration()](T* object) {
    if (generation.is_inherited()) {
      keep_for_ever(object);
    } else {
      std::default_delete<T>()(object);
    }
  };
  return {new T(std::forward<Arguments>(arguments)...), destroy};
}

}  // namespace cqpoll::detail
