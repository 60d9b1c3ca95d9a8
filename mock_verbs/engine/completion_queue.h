#pragma once

#include <infiniband/verbs.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "mock_verbs/engine/context.h"
#include "mock_verbs/engine/pending_completions.h"
#include "mock_verbs/engine/receive_queue.h"
#include "mock_verbs/engine/send_slots.h"
#include "mock_verbs/engine/sub_cq.h"

namespace cqpoll::mock {

class CompletionQueue;

// The rare requests that the layers below a queue pair make of it. The caller holds the control lock, so none of
// these calls is on the data path.
class QpControl {
 public:
  // One of the queue pair's completion queues has overrun, so the queue pair goes to the error state.
  virtual void on_cq_overrun() = 0;
  // Strict mode only. Stops auditing the sends that name `key`. Returns the wr_id of such a send, if the send may still
  // read or write the region.
  virtual std::optional<std::uint64_t> forget_sends_using(std::uint32_t key) = 0;

 protected:
  ~QpControl() = default;
};

// The parts of a queue pair that are needed to deliver its messages and completions. The queue pair owns its entry,
// and the entry never changes. The data path reaches the parts directly, without a virtual call.
struct QpEntry {
  std::uint32_t qpn;
  ReceiveQueue& receives;
  SendSlots& send_slots;
  CompletionQueue& send_completions;
  CompletionQueue& receive_completions;
  QpControl& control;
  void* owner;  // The front end may keep a pointer to its own object here.
};

// The completion queues of a node, and the queue pairs that complete on them. The node owns the table, but the table
// owns no queue: each queue adds and removes itself.
class QueueTable {
 public:
  // Returns null if this process has no such queue pair. To keep the entry alive, hold the lock of one of the queue
  // pair's completion queues, or be inside its responder gate.
  const QpEntry* find_queue_pair(std::uint32_t qpn) const { return queue_pairs_[index_of(qpn)].load(); }

  // The caller of every function below must hold the control lock.
  void add(const QpEntry& entry) {
    index_end_ = std::max(index_end_, index_of(entry.qpn) + 1);
    queue_pairs_[index_of(entry.qpn)].store(&entry);
  }
  void remove(const QpEntry& entry) { queue_pairs_[index_of(entry.qpn)].store(nullptr); }
  template <class Visit>
  void for_each_queue_pair(Visit visit) const {
    for (std::uint32_t index = 0; index < index_end_; ++index) {
      if (const QpEntry* entry = queue_pairs_[index].load()) visit(*entry);
    }
  }
  std::set<CompletionQueue*>& completion_queues() { return completion_queues_; }

 private:
  std::vector<std::atomic<const QpEntry*>> queue_pairs_ = std::vector<std::atomic<const QpEntry*>>(Limits{}.max_qp);
  std::uint32_t index_end_ = 0;  // No entry has ever had this index or a higher one.
  std::set<CompletionQueue*> completion_queues_;
};

// The owner's side of a completion queue, which merges the entries of the sub-CQs in ticket order. The front end's CQ
// object owns it. Any thread may call a function unless its comment asks for the control lock.
class CompletionQueue final : Agent::Client {
 public:
  // Hold the control lock for the constructor and the destructor. `subject` names this queue in events. `channel` may
  // be null.
  CompletionQueue(Context& context, QueueTable& queues, std::uint32_t capacity, EventQueue* channel, void* subject,
                  std::string name);
  ~CompletionQueue();

  // Calls `take(completion)` for at most `most` completions, with this queue's lock held. If the queue may serve a UD
  // queue pair, call Datagrams::collect_for() first.
  template <class Take>
  void poll(std::size_t most, Take take) {
    const std::lock_guard lock(lock_);
    std::size_t count = 0;
    const auto deliver = [&](const Completion& completion) {
      if (completion.retires_sends) retire(completion);
      take(completion);
      ++count;
    };
    if (instrumented_ || !pending_.empty()) [[unlikely]] {
      drain_sub_cqs_locked();
      pending_.poll(most, [&](const Completion& completion) {
        SendAudit* const audit = node_.send_audit();
        if (audit != nullptr && completion.is_receive) audit->on_receive_polled(completion.wc.qp_num);
        deliver(completion);
      });
    } else {
      Completion completion;
      while (count < most && this->take(completion)) deliver(completion);
    }
    if (count != 0) publish_ticket_limit();
  }

  // The queue pairs that send on this queue count their traffic in this stripe of the PortCounters.
  std::uint32_t counter_stripe() const { return counter_stripe_; }
  void expect_datagrams() { takes_datagrams_.store(true); }
  bool takes_datagrams() const { return takes_datagrams_.load(); }
  bool is_empty();
  void arm(bool solicited_only);
  void write(const Cqe& entry, const SgList& payload);
  // Raises the completion event, if a writer has made the event due.
  void deliver_event();

  // Moves every entry from the sub-CQs to the pending completions. This copies staged messages into their buffers and
  // frees their receive slots. The program still polls those completions as usual.
  void drain_sub_cqs();
  // Drains the sub-CQs, and stops chaos from hiding any of the completions that are now pending.
  void reveal();
  // After this call, polling a pending completion of the queue pair no longer frees slots of its send queue.
  void detach_from_send_queue(std::uint32_t qpn);
  // Discards every completion of the queue pair that has not been polled.
  void drop(std::uint32_t qpn);
  // Makes extra room, because a dead or stopped writer may hold a ticket whose entry will never arrive.
  void allow_for_lost_ticket();

  // The caller holds the control lock. Throws if more completions are waiting than the new capacity holds.
  void resize(std::uint32_t capacity);

  // Returns the sub-CQ that the process in `slot` writes to, and creates it on first use. A sub-CQ lasts until every
  // queue pair that opened it has closed it. The caller of these three functions holds the control lock.
  Offset open_sub_cq(std::uint32_t slot, std::uint32_t incarnation);
  void close_sub_cq(Offset sub_cq);
  // Never frees the sub-CQ's memory, because a stopped peer may still write there when it continues.
  void abandon_sub_cq(Offset sub_cq);

 private:
  struct OpenSubCq {
    SubCqReader reader;
    std::uint32_t slot = 0;
    std::uint32_t incarnation = 0;
    std::uint32_t users = 0;
    std::vector<CellRing> rings_ahead;  // A resize added these rings. The writer may have moved to one of them.
    Heap::Block record;
    std::vector<Heap::Block> blocks;
  };

  void service() override;
  void on_peer_death() override;

  CellRing add_ring(OpenSubCq& sub_cq, std::uint32_t cell_count);
  static const Cell* follow_writer(OpenSubCq& sub_cq);
  SubCqReader* earliest_sub_cq();
  bool take(Completion& completion);
  bool resolve(const Cell& cell, const std::byte* payload, Completion& completion);
  void retire(const Completion& completion);
  bool take_event();
  void drain_sub_cqs_locked();
  void publish_ticket_limit();
  std::vector<OpenSubCq>::iterator find_sub_cq(Offset sub_cq);

  Context& context_;
  NodeCore& node_;
  QueueTable& queues_;
  EventQueue* const channel_;
  void* const subject_;
  const bool instrumented_;  // If this is set, every completion passes through `pending_`.
  const std::uint32_t counter_stripe_;
  const std::string name_;
  Heap::Block record_block_;
  CqRecord& record_;
  SubCqWriter own_sub_cq_;
  std::atomic<bool> overrun_reported_{false};
  std::atomic<bool> takes_datagrams_{false};

  SpinLock lock_;
  std::uint32_t capacity_;
  std::vector<OpenSubCq> sub_cqs_;
  std::uint32_t next_ticket_ = 0;
  std::uint32_t allowance_ = 0;
  PendingCompletions pending_;
  bool armed_for_solicited_only_ = false;
};

}  // namespace cqpoll::mock
