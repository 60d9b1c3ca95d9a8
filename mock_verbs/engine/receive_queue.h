#pragma once

#include <infiniband/verbs.h>

#include <atomic>
#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "mock_verbs/engine/context.h"
#include "mock_verbs/engine/receive_ring.h"
#include "mock_verbs/engine/sub_cq.h"

namespace cqpoll::mock {

// The owner's side of a queue pair's own receive queue, or of a shared one.
class ReceiveQueue final : Agent::Client {
 public:
  // The live receive queues of a node. Each queue adds and removes itself.
  using Registry = std::set<ReceiveQueue*>;

  // Both with the control lock held. `subject` names a shared queue in events, and is null for a queue pair's own.
  ReceiveQueue(Context& context, Registry& registry, std::uint32_t pd, std::uint32_t max_wr, std::uint32_t max_sge,
               void* subject);
  ~ReceiveQueue();

  std::uint32_t max_wr() const { return ring_.shape().slot_count; }
  std::uint32_t max_sge() const { return ring_.shape().max_sge; }
  Offset offset() const { return block_.offset(); }
  void abandon() { block_.abandon(); }

  // Any thread.
  int post(ibv_recv_wr* request, ibv_recv_wr** bad_wr);
  std::uint32_t limit() const { return ring_.header().limit.load(); }
  void arm_limit(std::uint32_t limit) { ring_.header().limit.store(limit); }

  // The wr_id of a receive that is still posted and names `key`.
  std::optional<std::uint64_t> find_user_of(std::uint32_t key);

  // Copies `bytes` into the oldest receive, if there is one, and returns its entry.
  std::optional<Cqe> fill_next(std::uint32_t qpn, std::span<const std::byte> bytes);
  // From then on, what was sent before a post cannot land in it.
  void expect_datagrams() { takes_datagrams_.store(true); }
  bool takes_datagrams() const { return takes_datagrams_.load(); }

  // Each takes a receive for `qpn` and returns the entry that flushes it: the oldest, or one that a peer had begun on.
  std::optional<Cqe> flush_next(std::uint32_t qpn);
  std::optional<Cqe> flush_claimed(std::uint32_t qpn, std::uint32_t index);

  // With the completion queue's lock held. Puts a staged message in place, fills in the wr_id and frees the slot.
  // Returns false if the receive has been completed already.
  bool finish(const Cqe& entry, const std::byte* payload, ibv_wc& wc);
  // Frees the slot with no completion, unless it has been completed already.
  void discard(Cqe entry) { posted_[entry.slot].tag.compare_exchange_strong(entry.tag, 0); }

 private:
  // A private copy of what finish() needs, as the shared slot is in the sender's cache by then.
  struct Posted {
    std::atomic<std::uint32_t> tag{0};  // 0 while the slot is free
    std::uint32_t key = 0;
    std::uint64_t iova = 0;
    std::uint64_t wr_id = 0;
  };

  void service() override;
  int post_one(const ibv_recv_wr& request);
  Cqe flush_entry(std::uint32_t qpn, std::uint32_t index) const;

  Context& context_;
  Registry& registry_;
  RegionRecords& regions_;
  void* const subject_;
  Heap::Block block_;
  ReceiveRing ring_;
  std::vector<Posted> posted_;

  std::atomic<bool> takes_datagrams_{false};

  SpinLock post_lock_;
  std::uint64_t next_position_ = 0;
  std::uint32_t next_index_ = 0;
};

}  // namespace cqpoll::mock
