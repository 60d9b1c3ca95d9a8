#pragma once

#include <cstdint>
#include <memory>

#include "mock_verbs/engine/completion_queue.h"
#include "mock_verbs/engine/datagrams.h"
#include "mock_verbs/engine/memory_windows.h"
#include "mock_verbs/engine/node_core.h"
#include "mock_verbs/engine/receive_queue.h"

namespace cqpoll::mock {

// This process's presence on one fabric. All the process's contexts on that fabric share the node and keep it alive.
// The node owns the services that span queues, and does the work that has to visit every queue. NodeCore gives the
// order of the locks.
class Node final : public NodeCore {
 public:
  explicit Node(std::shared_ptr<Fabric> fabric);
  ~Node();

  // Each of these objects states its own rules for threads.
  Datagrams& datagrams() { return datagrams_; }
  MemoryWindows& windows() { return windows_; }
  QueueTable& queues() { return queues_; }

  // The caller of every function below must hold the control lock.
  ReceiveQueue::Registry& receive_queues() { return receive_queues_; }
  // Revokes the key. After the call returns, nothing reads or writes the region any more.
  void deregister(std::uint32_t key, Api api);
  // Gives the key new bounds and rights. The key itself stays the same.
  void reregister(std::uint32_t key, const Region& region);

 private:
  void close_region(std::uint32_t key);
  void report_users_of(std::uint32_t key, Api api);

  QueueTable queues_;
  ReceiveQueue::Registry receive_queues_;
  MemoryWindows windows_{*this};
  Datagrams datagrams_{*this};
};

}  // namespace cqpoll::mock
