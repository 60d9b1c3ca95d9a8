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

// The owner's side of a receive queue, which is either private to one queue pair or shared. Peers see the same queue as
// a ReceiveRing. The queue pair, or the front end's SRQ object, owns it.
class ReceiveQueue final : Agent::Client {
 public:
  // The live receive queues of a node. Each queue adds and removes itself.
  using Registry = std::set<ReceiveQueue*>;

  // Hold the control lock for the constructor and the destructor. `subject` names a shared queue in events, and is null
  // for a private queue.
  ReceiveQueue(Context& context, Registry& registry, std::uint32_t pd, std::uint32_t max_wr, std::uint32_t max_sge,
               void* subject);
  ~ReceiveQueue();

  std::uint32_t max_wr() const { return ring_.shape().slot_count; }
  std::uint32_t max_sge() const { return ring_.shape().max_sge; }
  Offset offset() const { return block_.offset(); }
  void abandon() { block_.abandon(); }

  // Any thread may call the functions of this group. If the queue may serve a UD queue pair, call
  // Datagrams::collect_for() before post().
  int post(ibv_recv_wr* request, ibv_recv_wr** bad_wr);
  std::uint32_t limit() const { return ring_.header().limit.load(); }
  void arm_limit(std::uint32_t limit) { ring_.header().limit.store(limit); }

  // Returns the wr_id of a receive that is still posted and names `key`, if there is such a receive.
  std::optional<std::uint64_t> find_user_of(std::uint32_t key);

  // Copies `bytes` into the oldest posted receive, and returns that receive's entry. Returns nothing if the queue is
  // empty.
  std::optional<Cqe> fill_next(std::uint32_t qpn, std::span<const std::byte> bytes);
  // Marks the queue as serving a UD queue pair. Datagrams::collect_for() then makes sure that a datagram never lands in
  // a receive that was posted after the datagram was sent.
  void expect_datagrams() { takes_datagrams_.store(true); }
  bool takes_datagrams() const { return takes_datagrams_.load(); }

  // Both functions claim a receive for `qpn`, and return the entry that flushes it. flush_next() claims the oldest
  // receive. flush_claimed() takes the receive in slot `index`, which a peer had begun to claim or fill.
  std::optional<Cqe> flush_next(std::uint32_t qpn);
  std::optional<Cqe> flush_claimed(std::uint32_t qpn, std::uint32_t index);

  // Copies a staged message into its buffer, fills in the wr_id and frees the slot. Returns false if the receive has
  // already been completed, or if the driver hides its completion. The caller holds the completion queue's lock.
  bool finish(const Cqe& entry, const std::byte* payload, ibv_wc& wc);
  // Frees the slot without a completion, unless the receive has already been completed.
  void discard(Cqe entry) { posted_[entry.slot].tag.compare_exchange_strong(entry.tag, 0); }

 private:
  // A process-private copy of the fields that finish() needs. By the time of finish() the shared slot is in the
  // sender's cache, so reading the shared slot would be slow.
  struct Posted {
    std::atomic<std::uint32_t> tag{0};  // The tag is 0 while the slot is free.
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
