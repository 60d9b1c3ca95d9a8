#include "mock_verbs/engine/responder_gate.h"

#include <unistd.h>

#include <chrono>
#include <fstream>
#include <string>

#include "mock_verbs/engine/qp_number.h"
#include "mock_verbs/engine/spin_lock.h"

namespace cqpoll::mock {
namespace {

// The time to wait for a requester that /proc cannot show to be stopped, such as a requester in a frozen cgroup or in
// another PID namespace. It is far longer than the largest single kernel copy takes.
constexpr std::chrono::seconds kLongestOperation{2};

// A stop signal takes effect only between system calls, so a thread that is stopped or gone is not inside a copy.
bool is_stopped_or_gone(int pid, int thread) {
  std::ifstream file("/proc/" + std::to_string(pid) + "/task/" + std::to_string(thread) + "/stat");
  std::string line;
  if (!std::getline(file, line)) return true;
  const std::size_t name_end = line.rfind(") ");
  return name_end == std::string::npos || std::string_view("TtZX").find(line[name_end + 2]) != std::string_view::npos;
}

}  // namespace

void ResponderGate::close_with_error(ResponderError error) {
  const std::uint64_t cause = std::uint64_t{static_cast<std::uint8_t>(error)} << kErrorShift;
  std::uint64_t word = word_.load();
  while ((word & kOpen) != 0) {
    if (word_.compare_exchange_weak(word, (word & ~kOpen) | cause)) return;
  }
}

const iovec* ResponderGate::begin_copy(std::byte* address, std::size_t length, std::size_t tail) {
  static thread_local const int thread = ::gettid();
  copier_.store(thread);
  copy_ranges_[0].base.store(address);
  copy_ranges_[0].length.store(length - tail);
  copy_ranges_[1].base.store(address + length - tail);
  copy_ranges_[1].length.store(tail);
  // Check for an eviction only after the ranges are set. An eviction that this check misses comes later, and so empties
  // the ranges.
  return is_evicted() ? nullptr : reinterpret_cast<const iovec*>(copy_ranges_.data());
}

void ResponderGate::open(std::uint32_t peer_qpn) {
  const auto opened = [peer_qpn](std::uint64_t word) {
    const std::uint64_t last_requester = (word & ~(kSequenceUnit - 1)) | (word & kMarks);
    return last_requester | std::uint64_t{peer_qpn} << kPeerShift | ((word + kEpoch) & kEpochMask) | kOpen;
  };
  std::uint64_t word = word_.load();
  for (;;) {
    if (word_.compare_exchange_weak(word, opened(word))) return;
  }
}

void ResponderGate::remove_dead_requester() {
  copier_.store(0);
  if (state().is_occupied()) word_.fetch_add(kSequenceUnit);
}

// Sets `bit` for the operation that `sequence` names. Returns false if that operation has already ended.
bool ResponderGate::mark(std::uint32_t sequence, std::uint64_t bit) {
  std::uint64_t word = word_.load();
  while (State(word).sequence() == sequence) {
    if (word_.compare_exchange_weak(word, word | bit)) return true;
  }
  return false;
}

void ResponderGate::evict(std::uint32_t sequence) {
  if (!mark(sequence, kEvicted)) return;
  // Empty the tail first. If only the head were empty, the kernel would put the first bytes where the last bytes
  // belong.
  copy_ranges_[1].length.store(0);
  copy_ranges_[0].length.store(0);
}

ResponderGate::WaitResult ResponderGate::wait_for_requester(const Fabric& fabric, std::uint32_t own_slot,
                                                            std::uint32_t sequence, std::uint32_t peer_incarnation) {
  const State seen = state();
  if (!seen.is_occupied() || seen.sequence() != sequence) return WaitResult::left;
  const ProcessSlot& peer = fabric.slot(slot_of(seen.peer()));
  const bool in_this_process = slot_of(seen.peer()) == own_slot;
  const bool visible = peer.pid_namespace.load() == fabric.slot(own_slot).pid_namespace.load();
  const auto deadline = std::chrono::steady_clock::now() + kLongestOperation;

  Backoff backoff;
  while (state().sequence() == seen.sequence()) {
    if (!in_this_process && backoff.is_sleeping()) {
      evict(seen.sequence());
      const bool dead = peer.incarnation.load() != peer_incarnation;
      const int pid = peer.pid.load();
      const int copier = copier_.load();
      const bool harmless = (dead && copier == 0) || (visible && is_stopped_or_gone(pid, copier != 0 ? copier : pid));
      const bool gives_up = harmless || std::chrono::steady_clock::now() > deadline;
      if (gives_up && mark(seen.sequence(), kAbandoned)) return dead ? WaitResult::dead : WaitResult::stalled;
    }
    backoff.wait();
  }
  return WaitResult::left;
}

}  // namespace cqpoll::mock
