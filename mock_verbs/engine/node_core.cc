#include "mock_verbs/engine/node_core.h"

#include <unistd.h>

#include <span>

#include "mock_verbs/fabric/fault_injection.h"

namespace cqpoll::mock {

NodeCore::NodeCore(std::shared_ptr<Fabric> fabric)
    : fabric_(std::move(fabric)),
      pid_(::getpid()),
      agent_(std::make_unique<Agent>(*fabric_, control_)),
      slot_(agent_->slot()),
      mapping_(mapping_of(slot_)),
      arena_(mapping_.arena()),
      heap_(mapping_),
      regions_(arena_.regions),
      send_audit_(fabric_->settings().strict ? std::make_unique<SendAudit>(arena_, fabric_->launch_state()) : nullptr) {
}

bool NodeCore::is_inherited() const { return ::getpid() != pid_; }

ArenaMapping& NodeCore::mapping_of(std::uint32_t slot) {
  const std::lock_guard lock(arenas_mutex_);
  if (!arenas_[slot]) arenas_[slot] = std::make_unique<ArenaMapping>(*fabric_, slot);
  return *arenas_[slot];
}

std::optional<Chaos> NodeCore::new_chaos() {
  const std::optional<std::uint64_t>& seed = fabric_->settings().chaos_seed;
  return seed ? std::optional(Chaos(*seed, ++chaotic_objects_)) : std::nullopt;
}

void NodeCore::lock_memory(std::uint64_t bytes) {
  if (exceeds_locked_memory(*fabric_, locked_bytes_ + bytes)) refuse(ENOMEM, "the cap on locked memory is reached");
  locked_bytes_ += bytes;
}

// Like most NICs, the mock waits a while before it reuses a number. Under chaos, a number is reused at once.
std::uint32_t NodeCore::allocate_qp_number() {
  const std::size_t reuse_delay = fabric_->settings().chaos_seed ? 0 : 256;
  const bool reuse = free_indexes_.size() > reuse_delay || indexes_used_ == arena_.queue_pairs.size();
  if (reuse && free_indexes_.empty()) refuse(ENOMEM, "no queue pair number is free");
  if (!reuse) return make_qpn(slot_, indexes_used_++);
  const std::uint32_t index = free_indexes_.front();
  free_indexes_.pop_front();
  return make_qpn(slot_, index);
}

void NodeCore::wait_for_requesters() {
  for (QpRecord& record : std::span(arena_.queue_pairs).first(indexes_used_.load())) {
    record.gate.wait_for_requester(*fabric_, slot_, record.gate.state().sequence(), record.peer_incarnation.load());
  }
}

}  // namespace cqpoll::mock
