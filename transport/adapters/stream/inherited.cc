#include "transport/adapters/stream/inherited.h"

#include <atomic>
#include <new>

namespace cqpoll::detail {

void keep_for_ever(const void* object) noexcept {
  struct Node {
    const void* object;
    const Node* next;
  };
  static constinit std::atomic<const Node*> kept{nullptr};
  if (auto* node = new (std::nothrow) Node{object, nullptr}) node->next = kept.exchange(node);
}

}  // namespace cqpoll::detail
