#pragma once

#include <cstdint>

#include "mock_verbs/engine/node.h"
#include "mock_verbs/engine/sg_list.h"

// What a process's own agent does to its memory for a peer, and the rules that it shares with peers that do it
// directly.
namespace cqpoll::mock {

// The agent, with the control lock held. `buffer` belongs to the queue pair, and is made on first need.
// Returns false if the errand has to wait its turn.
bool serve_copy_request(Node& node, RemoteCopyRequest& copy_request, Heap::Block& buffer);

// Stores the last byte last, as programs that spin on it expect.
void place_in_order(std::byte* destination, const SgList& source);

constexpr std::uint64_t atomic_result(RemoteCopyRequest::Kind kind, std::uint64_t old_value, std::uint64_t operand,
                                      std::uint64_t swap) {
  if (kind == RemoteCopyRequest::Kind::fetch_add) return old_value + operand;
  return old_value == operand ? swap : old_value;
}

// Makes the atomic operations on one process's memory take turns. A holder that dies or stops is evicted, which
// cancels its write, and loses the turn.
class AtomicsLock {
 public:
  static constexpr std::uint64_t kAgent = ~std::uint64_t{0};
  static std::uint64_t id_of_requester(std::uint32_t qpn, ResponderGate::State gate) {
    return std::uint64_t{qpn} << 32 | gate.sequence();
  }

  AtomicsLock(NodeCore& node, Arena& target, std::uint64_t name);
  AtomicsLock(const AtomicsLock&) = delete;
  ~AtomicsLock();

  // False if the target's own agent has the turn: its copy cannot be cancelled, so try again later.
  bool is_held() const { return held_; }

 private:
  std::atomic<std::uint64_t>& holder_;
  const std::uint64_t name_;
  bool held_ = false;
};

}  // namespace cqpoll::mock
