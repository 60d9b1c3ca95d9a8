#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "mock_verbs/engine/agent.h"
#include "mock_verbs/engine/arena.h"
#include "mock_verbs/engine/chaos.h"
#include "mock_verbs/engine/datagrams.h"
#include "mock_verbs/engine/heap.h"
#include "mock_verbs/engine/region_table.h"
#include "mock_verbs/engine/windows.h"

namespace cqpoll::mock {

class CompletionQueue;
class QueuePair;
class ReceiveQueue;

// This process's presence on one fabric, shared by all its contexts there.
//
// Locks, outermost first: the control lock (making, changing and destroying objects, and all that the agent does),
// a queue pair's, the windows' or the datagrams', a completion queue's, then the leaves. Posting and polling never take
// the control lock.
class Node {
 public:
  explicit Node(std::shared_ptr<Fabric> fabric);
  ~Node();

  Fabric& fabric() const { return *fabric_; }
  std::uint32_t slot() const { return slot_; }
  Arena& arena() const { return arena_; }
  Agent& agent() { return *agent_; }
  std::mutex& control() { return control_; }
  Arena& arena_of(std::uint32_t slot);
  Datagrams& datagrams() { return datagrams_; }
  Windows& windows() { return windows_; }
  // Returns once each peer has finished with the memory that it was reading or writing at the call.
  void wait_out_visitors();
  // In a forked child, where the arena is still the parent's and the agent does not exist.
  bool is_inherited() const;

  // Null if this process has no such queue pair. Hold the lock of one of its completion queues.
  QueuePair* find_queue_pair(std::uint32_t qpn) const { return queue_pairs_[index_of(qpn)].load(); }

  // All below: with the control lock held.
  Heap& heap() { return heap_; }
  RegionTable& regions() { return regions_; }
  std::uint32_t new_number() { return ++numbers_used_; }
  std::optional<Chaos> new_chaos();
  // Counts memory that a real device would pin. Locking throws ENOMEM above a cap.
  void lock_memory(std::uint64_t bytes);
  void unlock_memory(std::uint64_t bytes) { locked_bytes_ -= bytes; }

  std::uint32_t add_queue_pair(QueuePair& queue_pair);
  void remove_queue_pair(std::uint32_t qpn, bool reuse_number);
  template <class Visit>
  void for_each_queue_pair(Visit visit) {
    for (std::uint32_t index = 0; index < indexes_used_; ++index) {
      if (QueuePair* queue_pair = queue_pairs_[index].load()) visit(*queue_pair);
    }
  }
  std::set<CompletionQueue*>& completion_queues() { return completion_queues_; }
  std::set<ReceiveQueue*>& receive_queues() { return receive_queues_; }

  // Revokes the key. On return nothing is written to or read from the region any more.
  void deregister(std::uint32_t key, Dialect dialect);
  // The key stays the same.
  void reregister(std::uint32_t key, const Region& region);

 private:
  void close_region(std::uint32_t key);
  void report_users_of(std::uint32_t key, Dialect dialect);

  std::shared_ptr<Fabric> fabric_;
  const int pid_;
  std::mutex control_;
  std::unique_ptr<Agent> agent_;
  const std::uint32_t slot_;
  std::mutex arenas_mutex_;
  std::array<Mapping, kProcessSlots> arenas_;
  Arena& arena_;
  Heap heap_;
  RegionTable regions_;
  std::uint32_t numbers_used_ = 0;
  std::uint64_t chaotic_objects_ = 0;
  std::uint64_t locked_bytes_ = 0;
  std::vector<std::atomic<QueuePair*>> queue_pairs_;
  std::atomic<std::uint32_t> indexes_used_{0};
  std::deque<std::uint32_t> free_indexes_;
  std::set<CompletionQueue*> completion_queues_;
  std::set<ReceiveQueue*> receive_queues_;
  Windows windows_{*this};
  Datagrams datagrams_{*this};
};

}  // namespace cqpoll::mock
