#pragma once

#include <cstdint>

#include "mock_verbs/engine/gather.h"
#include "mock_verbs/engine/node.h"

// What a process's own agent does to its memory for a peer, and the rules that it shares with peers that do it
// directly.
namespace cqpoll::mock {

// The agent, with the control lock held. `buffer` belongs to the queue pair, and is made on first need.
// Returns false if the errand has to wait its turn.
bool serve_errand(Node& node, Errand& errand, Heap::Block& buffer);

// Stores the last byte last, as programs that spin on it expect.
void place_in_order(std::byte* destination, const Gather& source);

constexpr std::uint64_t atomic_result(Errand::Kind kind, std::uint64_t old_value, std::uint64_t operand,
                                      std::uint64_t swap) {
  if (kind == Errand::Kind::fetch_add) return old_value + operand;
  return old_value == operand ? swap : old_value;
}

// Makes the atomic operations on one process's memory take turns. A holder that dies or stops is evicted, which
// cancels its write, and loses the turn.
class AtomicsTurn {
 public:
  static constexpr std::uint64_t kAgent = ~std::uint64_t{0};
  static std::uint64_t name_of_visit(std::uint32_t qpn, Door::State door) {
    return std::uint64_t{qpn} << 32 | door.visits();
  }

  AtomicsTurn(NodeCore& node, Arena& target, std::uint64_t name);
  AtomicsTurn(const AtomicsTurn&) = delete;
  ~AtomicsTurn();

  // False if the target's own agent has the turn: its copy cannot be cancelled, so try again later.
  bool is_held() const { return held_; }

 private:
  std::atomic<std::uint64_t>& holder_;
  const std::uint64_t name_;
  bool held_ = false;
};

}  // namespace cqpoll::mock
