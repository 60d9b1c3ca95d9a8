#include "mock_verbs/engine/introduction.h"

#include <bit>

#include "mock_verbs/engine/spin_lock.h"

namespace cqpoll::mock {
namespace {

constexpr std::uint64_t kClosed = 0;
constexpr std::uint64_t kFree = 1;
constexpr std::uint32_t kNoAnswerYet = ~0U;
constexpr std::chrono::seconds kPatience{2};  // for a process that is stopped

QpRecord& record_of(NodeCore& node, std::uint32_t qpn) {
  return node.arena_of(slot_of(qpn)).queue_pairs[index_of(qpn)];
}

}  // namespace

std::uint32_t introduce(NodeCore& node, Caller caller, std::uint32_t public_qpn) {
  if (slot_of(public_qpn) == 0 || slot_of(public_qpn) >= kProcessSlots) return 0;
  std::atomic<std::uint64_t>& place = record_of(node, public_qpn).caller;
  std::atomic<std::uint32_t>& answer = record_of(node, caller.qpn).answer;

  ProcessSlot& process = node.fabric().slot(slot_of(public_qpn));
  const auto deadline = Clock::now() + kPatience;
  auto word = std::bit_cast<std::uint64_t>(caller);
  answer.store(kNoAnswerYet);
  bool has_called = false;
  Backoff backoff;
  while (answer.load() == kNoAnswerYet) {
    if (place.load() == kClosed || !ProcessSlot::is_alive(process.life.load()) || Clock::now() > deadline) break;
    std::uint64_t seen = kFree;
    if (!has_called && place.compare_exchange_strong(seen, word)) {
      has_called = true;
      process.ring(Topic::queue_pairs);
    }
    backoff.wait();
  }
  place.compare_exchange_strong(word, kFree);
  return answer.load() != kNoAnswerYet ? answer.load() : 0;
}

void take_callers(NodeCore& node, std::uint32_t public_qpn, bool takes) {
  record_of(node, public_qpn).caller.store(takes ? kFree : kClosed);
}

std::optional<Caller> waiting_caller(NodeCore& node, std::uint32_t public_qpn) {
  const std::uint64_t word = record_of(node, public_qpn).caller.load();
  return word > kFree ? std::optional(std::bit_cast<Caller>(word)) : std::nullopt;
}

void answer(NodeCore& node, std::uint32_t public_qpn, Caller caller, std::uint32_t qpn) {
  auto word = std::bit_cast<std::uint64_t>(caller);
  if (record_of(node, public_qpn).caller.compare_exchange_strong(word, kFree)) {
    record_of(node, caller.qpn).answer.store(qpn);
  }
}

}  // namespace cqpoll::mock
