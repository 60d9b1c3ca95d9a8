#pragma once

#include <sys/uio.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "mock_verbs/fabric/fabric.h"

namespace cqpoll::mock {

// Why a requester put the responder into the error state.
enum class ResponderError : std::uint8_t { none, bad_receive, bad_access, bad_request };

// How a requester, acting as the responder's NIC, gets at a queue pair of another process.
//
// The requester enters, executes one work request and leaves. The owner shuts the door and waits it out before it
// flushes or frees anything. A visitor that is killed or stopped inside is evicted instead of waited for: its next
// check fails, and the kernel copy that it was about to start moves nothing. So no process can block another.
class ResponderGate {
 public:
  // A snapshot of the door, which is one word so that checking it and going in are one step.
  class State {
   public:
    explicit State(std::uint64_t bits = 0) : bits_(bits) {}
    bool is_open() const { return (bits_ & kOpen) != 0; }
    bool is_occupied() const { return (bits_ & kSequenceUnit) != 0; }
    ResponderError error() const { return static_cast<ResponderError>((bits_ & kErrorMask) >> kErrorShift); }
    std::uint32_t peer() const { return static_cast<std::uint32_t>(bits_ >> kPeerShift) & 0xff'ffff; }
    std::uint32_t sequence() const { return static_cast<std::uint32_t>(bits_ / kSequenceUnit); }
    // Changes whenever the door is shut or opened anew.
    std::uint64_t identity() const { return bits_ & (kSequenceUnit - 1) & ~kMarks; }

   private:
    friend ResponderGate;
    std::uint64_t bits_;
  };

  enum class WaitResult : std::uint8_t { left, dead, stalled };

  State state() const { return State(word_.load()); }

  // The visitor's side. `seen` is a recent state(), open and not occupied.
  bool enter(State seen) { return word_.compare_exchange_strong(seen.bits_, (seen.bits_ & ~kMarks) + kSequenceUnit); }
  // Returns false if the owner gave up on this visit and shut the door, so that its work may count for nothing. What a
  // visitor did that was evicted but waited for, being only slow, stands.
  bool leave() { return (word_.fetch_add(kSequenceUnit) & (kAbandoned | kOpen)) != kAbandoned; }
  bool is_evicted() const { return (word_.load() & kEvicted) != 0; }
  void close_with_error(ResponderError error);

  // Names the owner's memory for one process_vm_readv or process_vm_writev, as two iovecs that an eviction empties.
  // The second holds the last `tail` bytes. Null if the visitor is evicted already.
  const iovec* begin_copy(std::byte* address, std::size_t length, std::size_t tail);
  void end_copy() { copier_.store(0); }

  // The owner's side.
  void open(std::uint32_t peer_qpn);
  void close() { word_.fetch_and(~(kOpen | kErrorMask)); }
  // Lets the next visitor in, after wait_out() found the last one dead.
  void remove_dead_requester();

  // Any process. Returns once the visit that `visits` counted, if it is one, can no longer touch the owner's memory.
  // `own_slot` is the caller's process slot, and `peer_life` what the visitor's slot held when it connected.
  WaitResult wait_for_requester(const Fabric& fabric, std::uint32_t own_slot, std::uint32_t sequence,
                                std::uint32_t peer_incarnation);

 private:
  // From the top: visits (16 bits, odd while occupied), peer's QP number (24), epoch (19), offence (2), abandoned,
  // evicted, open.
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
  std::atomic<std::int32_t> copier_{0};  // the thread that may be inside the kernel's copy
};

}  // namespace cqpoll::mock
