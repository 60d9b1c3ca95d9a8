#pragma once

#include <sys/uio.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "mock_verbs/fabric/fabric.h"

namespace cqpoll::mock {

// The reason why a requester put the responder into the error state.
enum class ResponderError : std::uint8_t { none, bad_receive, bad_access, bad_request };

// Controls how a requester, acting as the responder's NIC, accesses a queue pair that may belong to another process.
// The gate lives in the responder's arena, and the responder is called its owner.
//
// The requester enters, executes one work request and leaves; this is one operation. Before the owner flushes or frees
// anything, it closes the gate and waits for the requester to leave. A requester that is killed or stopped inside is
// evicted instead of waited for: its next check fails, and a kernel copy that it was about to start moves no bytes. So
// no process can block another.
class ResponderGate {
 public:
  // A snapshot of the gate. The whole state is one word, so that checking the state and entering are one atomic step.
  class State {
   public:
    explicit State(std::uint64_t bits = 0) : bits_(bits) {}
    bool is_open() const { return (bits_ & kOpen) != 0; }
    bool is_occupied() const { return (bits_ & kSequenceUnit) != 0; }
    ResponderError error() const { return static_cast<ResponderError>((bits_ & kErrorMask) >> kErrorShift); }
    std::uint32_t peer() const { return static_cast<std::uint32_t>(bits_ >> kPeerShift) & 0xff'ffff; }
    std::uint32_t sequence() const { return static_cast<std::uint32_t>(bits_ / kSequenceUnit); }
    // The identity changes whenever the gate is closed or opened again.
    std::uint64_t identity() const { return bits_ & (kSequenceUnit - 1) & ~kMarks; }

   private:
    friend ResponderGate;
    std::uint64_t bits_;
  };

  enum class WaitResult : std::uint8_t { left, dead, stalled };

  State state() const { return State(word_.load()); }

  // The requester calls the functions of this group. `seen` must be a recent state() that is open and not occupied.
  // enter() returns false if the state has changed since then.
  bool enter(State seen) { return word_.compare_exchange_strong(seen.bits_, (seen.bits_ & ~kMarks) + kSequenceUnit); }
  // Returns false if the owner gave up waiting for this operation and closed the gate, in which case the operation's
  // work may have had no effect. If the requester was evicted for being slow but the owner did wait for it, the work
  // stands.
  bool leave() { return (word_.fetch_add(kSequenceUnit) & (kAbandoned | kOpen)) != kAbandoned; }
  bool is_evicted() const { return (word_.load() & kEvicted) != 0; }
  void close_with_error(ResponderError error);

  // Describes the owner's memory for one process_vm_readv() or process_vm_writev(), as two iovecs that an eviction
  // empties. The second iovec holds the last `tail` bytes. Returns null if the requester has already been evicted.
  const iovec* begin_copy(std::byte* address, std::size_t length, std::size_t tail);
  void end_copy() { copier_.store(0); }

  // The owner calls the functions of this group.
  void open(std::uint32_t peer_qpn);
  void close() { word_.fetch_and(~(kOpen | kErrorMask)); }
  // Lets the next requester enter, after wait_for_requester() has found the last requester dead.
  void remove_dead_requester();

  // Returns once the operation that `sequence` names can no longer touch the owner's memory, or at once if no such
  // operation is in progress. Any process may call this. `own_slot` is the caller's process slot, and
  // `peer_incarnation` is the incarnation that the requester's process had when the queue pairs were connected.
  WaitResult wait_for_requester(const Fabric& fabric, std::uint32_t own_slot, std::uint32_t sequence,
                                std::uint32_t peer_incarnation);

 private:
  // The word holds, from the highest bit down: the sequence (16 bits, odd while a requester is inside), the peer's QP
  // number (24 bits), the epoch (19 bits), the ResponderError (2 bits), and the flags abandoned, evicted and open.
  static constexpr std::uint64_t kOpen = 1;
  static constexpr std::uint64_t kEvicted = 2;
  static constexpr std::uint64_t kAbandoned = 4;
  static constexpr std::uint64_t kMarks = kEvicted | kAbandoned;
  static constexpr unsigned kErrorShift = 3;
  static constexpr std::uint64_t kErrorMask = 3 << kErrorShift;
  static constexpr std::uint64_t kEpoch = 1 << 5;
  static constexpr unsigned kPeerShift = 24;
  static constexpr std::uint64_t kEpochMask = (1 << kPeerShift) - kEpoch;
  static constexpr std::uint64_t kSequenceUnit = std::uint64_t{1} << 48;

  struct CopyRange {
    std::atomic<std::byte*> base{nullptr};
    std::atomic<std::size_t> length{0};
  };
  static_assert(sizeof(CopyRange) == sizeof(iovec));

  bool mark(std::uint32_t sequence, std::uint64_t bit);
  void evict(std::uint32_t sequence);

  std::atomic<std::uint64_t> word_{0};
  std::array<CopyRange, 2> copy_ranges_{};
  std::atomic<std::int32_t> copier_{0};  // The id of the thread that may be inside the kernel's copy, or 0.
};

}  // namespace cqpoll::mock
