#include "mock_verbs/engine/send_audit.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "mock_verbs/engine/opcodes.h"
#include "mock_verbs/fabric/text.h"

namespace cqpoll::mock {

SendAudit::SendAudit(Arena& arena, LaunchState& launch_state) : arena_(arena), launch_state_(launch_state) {
  arena_.arrivals.are_counted.store(true);
}

void SendAudit::add(const ReceiveRing& receives) {
  const std::lock_guard lock(mutex_);
  receive_rings_.insert(&receives);
}

void SendAudit::remove(const ReceiveRing& receives) {
  const std::lock_guard lock(mutex_);
  receive_rings_.erase(&receives);
}

SendAudit::Posted* SendAudit::find(std::uint32_t qpn, std::uint32_t count) {
  const auto queue = queues_.find(qpn);
  if (queue == queues_.end()) return nullptr;
  std::deque<Posted>& posted = queue->second.posted;
  const auto is_earlier = [count](const Posted& each) { return static_cast<std::int32_t>(each.count - count) < 0; };
  const auto found = std::ranges::partition_point(posted, is_earlier);
  return found != posted.end() && found->count == count ? &*found : nullptr;
}

// Returns a hash of the bytes, or nothing if a key is bad. The request's own completion reports a bad key.
std::optional<std::size_t> SendAudit::digest_of(const std::vector<ibv_sge>& sges) const {
  std::size_t digest = 0;
  for (const ibv_sge& sge : sges) {
    const RegionRecord* region = arena_.regions.find(sge.lkey, sge.addr, sge.length);
    if (region == nullptr) return std::nullopt;
    const std::string_view bytes(reinterpret_cast<const char*>(region->translate(sge.addr)), sge.length);
    digest = digest * 31 + std::hash<std::string_view>()(bytes);
  }
  return digest;
}

// The requests of a peer that is not in strict mode are not counted, so such a peer may always have written.
bool SendAudit::has_reply_in_memory(const Queue& queue, const Posted& posted) const {
  if (!posted.delivery) return false;
  const Arrivals* peer = posted.delivery->peer;
  return arena_.arrivals.writes.load() - queue.writes_to_self != posted.delivery->writes ||
         (peer != nullptr && !peer->are_counted.load());
}

// Another process that has seen the request can reply by a way that the mock does not see, such as a socket. A program
// that asked for a completion is taken to wait for that instead.
bool SendAudit::may_have_reply_elsewhere(const Posted& posted) {
  if (posted.is_signalled || !posted.delivery || posted.delivery->peer == nullptr) return false;
  return posted.delivery->is_write || posted.delivery->peer->polled_receives.load() != posted.delivery->polled_by_peer;
}

bool SendAudit::may_be_known_delivered(const Queue& queue, const Posted& posted) const {
  return has_reply_in_memory(queue, posted) || may_have_reply_elsewhere(posted);
}

// A slot still names its buffer after its receive has finished, until the slot is posted again.
bool SendAudit::has_received_into(const Posted& posted) const {
  if (!posted.delivery || posted.delivery->messages == arena_.arrivals.messages.load()) return false;
  const auto overlaps_request = [&](const ibv_sge& received) {
    return std::ranges::any_of(posted.sges, [&](const ibv_sge& sent) {
      return sent.addr < received.addr + received.length && received.addr < sent.addr + sent.length;
    });
  };
  for (const ReceiveRing* ring : receive_rings_) {
    for (std::uint32_t index = 0; index < ring->shape().slot_count; ++index) {
      ReceiveSlot& slot = ring->slot(index);
      if (ReceiveSlot::is_posted(slot.state.load())) continue;
      if (std::ranges::any_of(std::span(slot.sges(), slot.sge_count), overlaps_request)) return true;
    }
  }
  return false;
}

// Each change is seen only once.
bool SendAudit::has_changed(Posted& posted) const {
  if (!posted.digest) return false;
  const std::size_t digest = digest_of(posted.sges).value_or(*posted.digest);
  return std::exchange(*posted.digest, digest) != digest && !has_received_into(posted);
}

std::string SendAudit::describe_change(std::uint32_t qpn, const Queue& queue, const Posted& posted) {
  const Api api = queue.sender.api;
  return name_of(Verb::post_send, api) + " on " + name_of(Object::qp, api) + " " + hex(qpn) + ": the buffer of " +
         name_of_request(posted.wr_id, api) + " changed before its completion was polled";
}

void SendAudit::verify(std::uint32_t qpn, const Queue& queue, Posted& posted) {
  if (!has_changed(posted)) return;
  launch_state_.report_misuse(
      describe_change(qpn, queue, posted) +
      "; the device may read it until then, or until the peer has replied, unless it is sent inline");
}

// The program is about to learn something that may prove the delivery of the requests executed so far. So this is the
// last moment at which their buffers must be unchanged. A peer that replies on the request's own queue pair is taken to
// use no other way.
void SendAudit::end_audits(std::uint32_t replying_qpn, bool is_message) {
  const std::uint64_t messages = arena_.arrivals.messages.load();
  for (auto entry = queues_.begin(); entry != queues_.end();) {
    const std::uint32_t qpn = entry->first;
    Queue& queue = entry->second;
    // A datagram may be lost anyway, so a protocol may give one up on any message. UCX does when two connects cross.
    const bool ends_all = !is_message || queue.sender.sends_datagrams;
    const auto ends = [&](const Posted& posted) {
      return posted.delivery && (ends_all || posted.delivery->messages != messages);
    };
    for (Posted& posted : queue.posted) {
      if (!ends(posted) || has_reply_in_memory(queue, posted)) continue;
      if (qpn == replying_qpn || !may_have_reply_elsewhere(posted)) verify(qpn, queue, posted);
    }
    std::erase_if(queue.posted, ends);
    entry = queue.posted.empty() ? queues_.erase(entry) : std::next(entry);
  }
}

void SendAudit::on_post(std::uint32_t qpn, std::uint32_t count, const ibv_send_wr& request, const Sender& sender) {
  if ((request.send_flags & IBV_SEND_INLINE) != 0 || is_among(request.opcode, kWindowChanges)) return;
  const bool is_signalled = sender.signals_all || (request.send_flags & IBV_SEND_SIGNALED) != 0;
  const bool is_fenced = sender.waits_at_fence || (request.send_flags & IBV_SEND_FENCE) != 0;
  Posted posted{count, request.wr_id, is_signalled, is_fenced, {request.sg_list, request.sg_list + request.num_sge}};
  std::erase_if(posted.sges, [](const ibv_sge& sge) { return sge.length == 0; });
  if (!is_among(request.opcode, kFetches)) posted.digest = digest_of(posted.sges);
  const std::lock_guard lock(mutex_);
  Queue& queue = queues_[qpn];
  queue.sender = sender;
  queue.posted.push_back(std::move(posted));
}

void SendAudit::on_attempt(std::uint32_t qpn, std::uint32_t count, ibv_wr_opcode opcode, Arrivals* target,
                           bool has_waited) {
  if (is_among(opcode, kWindowChanges)) return;
  const bool is_message = is_among(opcode, kMessages) || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
  const bool is_write = is_among(opcode, kWrites | kFetches) && opcode != IBV_WR_RDMA_READ;
  const bool is_to_self = target == &arena_.arrivals;
  const std::lock_guard lock(mutex_);
  if (is_among(opcode, kFetches)) end_audits(0, false);  // What it fetches may be a reply.

  if (Posted* posted = find(qpn, count); posted != nullptr && posted->digest) {
    const Queue& queue = queues_[qpn];
    if (has_waited && posted->is_fenced) {
      posted->digest = digest_of(posted->sges).value_or(0);  // The READ that it waited for may have filled the buffer.
    } else if (has_waited) {
      verify(qpn, queue, *posted);
    }
    if (target != nullptr) {
      posted->delivery = {arena_.arrivals.messages.load(), arena_.arrivals.writes.load() - queue.writes_to_self,
                          is_to_self ? nullptr : target, target->polled_receives.load(), is_write};
    }
  }
  if (target == nullptr) return;
  if (is_message) ++target->messages;
  if (is_write) ++target->writes;
  if (is_write && is_to_self && queues_.contains(qpn)) ++queues_[qpn].writes_to_self;
}

void SendAudit::on_retry(std::uint32_t qpn, std::uint32_t count) {
  const std::lock_guard lock(mutex_);
  if (Posted* posted = find(qpn, count)) posted->delivery.reset();
}

void SendAudit::on_retire(std::uint32_t qpn, std::uint32_t count, bool succeeded) {
  const std::lock_guard lock(mutex_);
  const auto entry = queues_.find(qpn);
  if (entry == queues_.end()) return;
  Queue& queue = entry->second;
  while (!queue.posted.empty() && static_cast<std::int32_t>(queue.posted.front().count - count) <= 0) {
    Posted& posted = queue.posted.front();
    if (succeeded && !may_be_known_delivered(queue, posted)) {
      verify(qpn, queue, posted);
    } else if (succeeded && !has_warned_ && !has_reply_in_memory(queue, posted) && has_changed(posted)) {
      has_warned_ = true;
      launch_state_.warn(describe_change(qpn, queue, posted) +
                         ", and no reply came through the device; that is correct only if one came by another way");
    }
    queue.posted.pop_front();
  }
}

void SendAudit::on_receive_polled(std::uint32_t qpn) {
  ++arena_.arrivals.polled_receives;
  const std::lock_guard lock(mutex_);
  end_audits(qpn, true);
}

void SendAudit::clear(std::uint32_t qpn) {
  const std::lock_guard lock(mutex_);
  queues_.erase(qpn);
}

std::optional<std::uint64_t> SendAudit::forget_users_of(std::uint32_t qpn, std::uint32_t key) {
  const std::lock_guard lock(mutex_);
  const auto entry = queues_.find(qpn);
  if (entry == queues_.end()) return std::nullopt;
  std::optional<std::uint64_t> wr_id;
  std::erase_if(entry->second.posted, [&](const Posted& posted) {
    const bool uses_key = std::ranges::count(posted.sges, key, &ibv_sge::lkey) != 0;
    if (uses_key && !wr_id && !may_be_known_delivered(entry->second, posted)) wr_id = posted.wr_id;
    return uses_key;
  });
  return wr_id;
}

}  // namespace cqpoll::mock
