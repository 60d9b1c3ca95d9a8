#pragma once

#include <memory>
#include <vector>

namespace cqpoll::detail {

// Appends `item` to a list from which nobody removes objects that have been destroyed. Expired pointers are pruned
// whenever the vector is full, so the vector grows only if all of its objects are alive.
template <class T>
void prune_and_append(std::vector<std::weak_ptr<T>>& list, const std::shared_ptr<T>& item) {
  if (list.size() == list.capacity()) {
    std::erase_if(list, [](const std::weak_ptr<T>& each) { return each.expired(); });
  }
  list.emplace_back(item);
}

}  // namespace cqpoll::detail
