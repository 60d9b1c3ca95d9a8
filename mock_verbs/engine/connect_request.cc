#include "mock_verbs/engine/connect_request.h"

#include <bit>

#include "mock_verbs/engine/spin_lock.h"

namespace cqpoll::mock {
namespace {

constexpr std::uint64_t kClosed = 0;
constexpr std::uint64_t kFree = 1;
constexpr std::uint32_t kNoReplyYet = ~0U;
constexpr std::chrono::seconds kReplyTimeout{2};  // A process that is stopped would never reply.

QpRecord& record_of(NodeCore& node, std::uint32_t qpn) {
  return node.arena_of(slot_of(qpn)).queue_pairs[index_of(qpn)];
}

}  // namespace

std::uint32_t send_connect_request(NodeCore& node, ConnectRequest request, std::uint32_t public_qpn) {
  if (slot_of(public_qpn) == 0 || slot_of(public_qpn) >= kProcessSlots) return 0;
  std::atomic<std::uint64_t>& place = record_of(node, public_qpn).connect_request;
  std::atomic<std::uint32_t>& reply = record_of(node, request.qpn).connect_reply;

  ProcessSlot& process = node.fabric().slot(slot_of(public_qpn));
  const auto deadline = Clock::now() + kReplyTimeout;
  auto word = std::bit_cast<std::uint64_t>(request);
  reply.store(kNoReplyYet);
  bool is_posted = false;
  Backoff backoff;
  while (reply.load() == kNoReplyYet) {
    if (place.load() == kClosed || !ProcessSlot::is_alive(process.incarnation.load()) || Clock::now() > deadline) break;
    std::uint64_t seen = kFree;
    if (!is_posted && place.compare_exchange_strong(seen, word)) {
      is_posted = true;
      process.notify(Topic::queue_pairs);
    }
    backoff.wait();
  }
  place.compare_exchange_strong(word, kFree);
  return reply.load() != kNoReplyYet ? reply.load() : 0;
}

void set_listening(NodeCore& node, std::uint32_t public_qpn, bool listening) {
  record_of(node, public_qpn).connect_request.store(listening ? kFree : kClosed);
}

std::optional<ConnectRequest> pending_connect_request(NodeCore& node, std::uint32_t public_qpn) {
  const std::uint64_t word = record_of(node, public_qpn).connect_request.load();
  return word > kFree ? std::optional(std::bit_cast<ConnectRequest>(word)) : std::nullopt;
}

void reply_to_connect_request(NodeCore& node, std::uint32_t public_qpn, ConnectRequest request, std::uint32_t qpn) {
  auto word = std::bit_cast<std::uint64_t>(request);
  if (record_of(node, public_qpn).connect_request.compare_exchange_strong(word, kFree)) {
    record_of(node, request.qpn).connect_reply.store(qpn);
  }
}

}  // namespace cqpoll::mock
