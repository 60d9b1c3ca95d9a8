#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>

#include "mock_verbs/engine/agent.h"
#include "mock_verbs/engine/arena_mapping.h"
#include "mock_verbs/engine/chaos.h"
#include "mock_verbs/engine/heap.h"
#include "mock_verbs/engine/region_table.h"
#include "mock_verbs/engine/send_audit.h"
#include "mock_verbs/fabric/fabric.h"

namespace cqpoll::mock {

// The state that all parts of a Node share: this process's slot, arena, agent and allocators on one fabric. NodeCore
// knows nothing of queues, so every queue class may depend on it. It exists only as the base of a Node.
//
// The locks of a node are taken in this order, outermost first:
//   1. The control lock. It covers creating, modifying and destroying objects, and everything that the agent does.
//   2. A queue pair's lock.
//   3. The lock of the memory windows, or a lock of the datagram service.
//   4. A completion queue's lock.
//   5. The leaf locks.
// The engine never takes the control lock to post or to poll.
class NodeCore {
 public:
  // Any thread may call the functions of this group.
  Fabric& fabric() const { return *fabric_; }
  std::uint32_t slot() const { return slot_; }
  Arena& arena() const { return arena_; }
  ArenaMapping& mapping() const { return mapping_; }
  Agent& agent() { return *agent_; }
  std::mutex& control_mutex() { return control_; }
  // Maps the arena of the process in `slot` on first use. The mapping lasts as long as the node.
  ArenaMapping& mapping_of(std::uint32_t slot);
  Arena& arena_of(std::uint32_t slot) { return mapping_of(slot).arena(); }
  // Returns null unless the launch is in strict mode.
  SendAudit* send_audit() const { return send_audit_.get(); }
  // Returns once every peer has finished with the memory that it was reading or writing at the time of the call.
  void wait_for_requesters();
  // True in a forked child, where the arena still belongs to the parent and the agent thread does not exist.
  bool is_inherited() const;

  // The caller of every function below must hold the control lock.
  Heap& heap() { return heap_; }
  RegionTable& regions() { return regions_; }
  std::uint32_t new_number() { return ++numbers_used_; }
  // Returns the random source for one new object, or nothing if the launch has no chaos.
  std::optional<Chaos> new_chaos();
  // These two count the memory that a real device would pin. lock_memory() throws ENOMEM above a `memlock` cap.
  void lock_memory(std::uint64_t bytes);
  void unlock_memory(std::uint64_t bytes) { locked_bytes_ -= bytes; }
  // Throws ENOMEM if every queue pair number is in use.
  std::uint32_t allocate_qp_number();
  void free_qp_number(std::uint32_t qpn) { free_indexes_.push_back(index_of(qpn)); }

 protected:
  explicit NodeCore(std::shared_ptr<Fabric> fabric);
  ~NodeCore() { stop_agent(); }

  // Joins the agent thread. This must happen before anything that the agent uses is destroyed.
  void stop_agent() { agent_.reset(); }

 private:
  std::shared_ptr<Fabric> fabric_;
  const int pid_;
  std::mutex control_;
  std::unique_ptr<Agent> agent_;
  const std::uint32_t slot_;
  std::mutex arenas_mutex_;
  std::array<std::unique_ptr<ArenaMapping>, kProcessSlots> arenas_;
  ArenaMapping& mapping_;
  Arena& arena_;
  Heap heap_;
  RegionTable regions_;
  const std::unique_ptr<SendAudit> send_audit_;
  std::uint32_t numbers_used_ = 0;
  std::uint64_t chaotic_objects_ = 0;
  std::uint64_t locked_bytes_ = 0;
  std::atomic<std::uint32_t> indexes_used_{0};
  std::deque<std::uint32_t> free_indexes_;
};

}  // namespace cqpoll::mock
