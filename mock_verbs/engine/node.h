#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "mock_verbs/engine/agent.h"
#include "mock_verbs/engine/arena.h"
#include "mock_verbs/engine/heap.h"
#include "mock_verbs/engine/region_table.h"

namespace cqpoll::mock {

class CompletionQueue;
class QueuePair;

// This process's presence on one fabric, shared by all its contexts there.
//
// Locks, outermost first: the control lock (making, changing and destroying objects, and all that the agent does),
// a queue pair's, a completion queue's, then the leaves. Posting and polling never take the control lock.
class Node {
 public:
  explicit Node(std::shared_ptr<Fabric> fabric);
  ~Node();

  Fabric& fabric() const { return *fabric_; }
  std::uint32_t slot() const { return slot_; }
  Arena& arena() const { return arena_; }
  Agent& agent() { return *agent_; }
  std::mutex& control() { return control_; }
  // In a forked child, where the arena is still the parent's and the agent does not exist.
  bool is_inherited() const;

  // Null if this process has no such queue pair. Hold the lock of one of its completion queues.
  QueuePair* find_queue_pair(std::uint32_t qpn) const { return queue_pairs_[index_of(qpn)].load(); }

  // All below: with the control lock held.
  Heap& heap() { return heap_; }
  RegionTable& regions() { return regions_; }
  Arena& arena_of(std::uint32_t slot);
  std::uint32_t new_domain() { return ++domains_; }

  std::uint32_t add_queue_pair(QueuePair& queue_pair);
  void remove_queue_pair(std::uint32_t qpn, bool reuse_number);
  template <class Visit>
  void for_each_queue_pair(Visit visit) {
    for (std::uint32_t index = 0; index < indexes_used_; ++index) {
      if (QueuePair* queue_pair = queue_pairs_[index].load()) visit(*queue_pair);
    }
  }
  std::set<CompletionQueue*>& completion_queues() { return completion_queues_; }

  // Revokes the key. On return nothing is written to or read from the region any more.
  void deregister(std::uint32_t key);

 private:
  std::shared_ptr<Fabric> fabric_;
  const int pid_;
  std::mutex control_;
  std::unique_ptr<Agent> agent_;
  const std::uint32_t slot_;
  std::array<Mapping, kProcessSlots> arenas_;
  Arena& arena_;
  Heap heap_;
  RegionTable regions_;
  std::uint32_t domains_ = 0;
  std::vector<std::atomic<QueuePair*>> queue_pairs_;
  std::uint32_t indexes_used_ = 0;
  std::deque<std::uint32_t> free_indexes_;
  std::set<CompletionQueue*> completion_queues_;
};

}  // namespace cqpoll::mock
