#pragma once

#include <cstdint>

#include "mock_verbs/engine/node.h"
#include "mock_verbs/engine/sg_list.h"

// The copies and atomic operations that an agent performs on its own process's memory for a peer, and the rules that
// the agent shares with peers that access the memory directly.
namespace cqpoll::mock {

// Only the agent calls this, with the control lock held. `buffer` is the queue pair's bounce buffer, which is allocated
// on first use. Returns false if the request could not get the AtomicsLock and has to be tried again.
bool serve_copy_request(Node& node, RemoteCopyRequest& copy_request, Heap::Block& buffer);

// Copies `source`, and stores the last byte last, because programs spin on that byte.
void place_in_order(std::byte* destination, const SgList& source);

constexpr std::uint64_t atomic_result(RemoteCopyRequest::Kind kind, std::uint64_t old_value, std::uint64_t operand,
                                      std::uint64_t swap) {
  if (kind == RemoteCopyRequest::Kind::fetch_add) return old_value + operand;
  return old_value == operand ? swap : old_value;
}

// A scoped lock that serialises the atomic operations on one process's memory. A holder that dies or stops is evicted
// from its gate, which cancels its write, and then loses the lock.
class AtomicsLock {
 public:
  static constexpr std::uint64_t kAgent = ~std::uint64_t{0};
  static std::uint64_t id_of_requester(std::uint32_t qpn, ResponderGate::State gate) {
    return std::uint64_t{qpn} << 32 | gate.sequence();
  }

  AtomicsLock(NodeCore& node, Arena& target, std::uint64_t name);
  AtomicsLock(const AtomicsLock&) = delete;
  ~AtomicsLock();

  // Returns false if the target's own agent holds the lock. The agent's copy cannot be cancelled, so the caller must
  // try again later.
  bool is_held() const { return held_; }

 private:
  std::atomic<std::uint64_t>& holder_;
  const std::uint64_t name_;
  bool held_ = false;
};

}  // namespace cqpoll::mock
