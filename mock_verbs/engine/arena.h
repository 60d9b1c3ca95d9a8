#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "mock_verbs/engine/mailboxes.h"
#include "mock_verbs/engine/messages.h"
#include "mock_verbs/engine/qp_number.h"
#include "mock_verbs/engine/region_record.h"
#include "mock_verbs/engine/responder_gate.h"
#include "mock_verbs/fabric/fabric.h"

namespace cqpoll::mock {

// A byte position in an arena. Unlike a pointer, it is the same in every process that maps the arena. 0 means none.
using Offset = std::uint64_t;

// What a requester must know about the responder. The responder writes these fields before it opens its gate, and a
// requester reads them only while inside the gate.
struct ResponderInfo {
  ibv_qp_type type = IBV_QPT_RC;
  std::uint32_t device = 0;
  std::uint32_t port = 0;
  std::uint32_t pd = 0;
  std::uint32_t mtu_bytes = 0;
  std::uint32_t first_psn = 0;
  ibv_ah_attr address{};  // The responder sends its acknowledgements to this address.
  std::uint16_t pkey = 0;
  bool serves_fetches = false;
  Offset receive_ring = 0;
  Offset sub_cq = 0;
};

// A copy that the requester is not allowed to make itself, and so asks the responder's agent to make.
struct RemoteCopyRequest {
  enum class State : std::uint32_t { idle, posted, done, failed };
  enum class Kind : std::uint32_t { make_buffer, write, read, compare_swap, fetch_add };
  static constexpr std::size_t kBufferBytes = 256 * 1024;

  std::atomic<State> state{State::idle};  // The agent owns the other fields while the state is `posted`.
  Kind kind = Kind::make_buffer;
  std::uint32_t key = 0;
  std::uint32_t length = 0;
  std::uint64_t iova = 0;
  std::uint64_t operand = 0;  // The value to add, or to compare with.
  std::uint64_t swap = 0;
  Offset buffer = 0;
};

// The responder's half of a queue pair, in shared memory. It holds the state that the peer reads and writes.
struct QpRecord {
  alignas(kCacheLine) ResponderGate gate;
  // One more than the index of the receive slot that the peer is claiming or filling, or 0 if there is no such slot.
  std::atomic<std::uint32_t> claim{0};
  alignas(kCacheLine) ResponderInfo responder;
  // This tells the peer's process apart from a later process in the same slot.
  std::atomic<std::uint32_t> peer_incarnation{0};
  std::atomic<std::uint32_t> access{0};
  std::atomic<std::uint32_t> min_rnr_timer{0};
  alignas(kCacheLine) RemoteCopyRequest copy_request;
  std::atomic<std::uint64_t> connect_request{0};  // connect_request.h describes how this field and the next are used.
  std::atomic<std::uint32_t> connect_reply{0};
};

// Counts what has reached a process, for the SendAudit of that process and of its peers. Only strict mode counts.
struct Arrivals {
  std::atomic<bool> are_counted;
  std::atomic<std::uint64_t> messages;  // Requests that take a receive, which the program learns of when it polls.
  std::atomic<std::uint64_t> writes;    // WRITEs and atomics, which the program may see in its memory at once.
  std::atomic<std::uint64_t> polled_receives;
};

// One process's share of the fabric's memory. An Arena is never constructed: the memory starts as zeros, and a page
// costs nothing until it is touched. The process's Heap hands out the memory that follows this structure.
struct Arena {
  std::array<QpRecord, Limits{}.max_qp> queue_pairs;
  RegionRecords regions;
  alignas(kCacheLine) std::atomic<std::uint64_t> atomics_holder;
  Mailboxes<Datagram> datagrams;
  Mailboxes<CmMessage> cm_messages;
  alignas(kCacheLine) Arrivals arrivals;
};

}  // namespace cqpoll::mock
