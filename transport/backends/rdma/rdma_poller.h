#pragma once

#include <boost/intrusive/list.hpp>
#include <list>
#include <unordered_map>

#include "transport/backends/rdma/receive_buffers.h"

namespace cqpoll::detail {

// One data poller's CQs on one device, with their completion channel and the receive buffers.
class RdmaPoller final : public LinkPoller, public std::enable_shared_from_this<RdmaPoller> {
 public:
  // What the poller needs of a link.
  class Member : public boost::intrusive::list_base_hook<boost::intrusive::link_mode<boost::intrusive::auto_unlink>> {
   public:
    void* context() const { return context_; }
    virtual std::uint32_t qp_number() const = 0;
    // What an AsyncEvent about the link's QP has as its subject.
    virtual const void* identity() const = 0;
    virtual const void* receive_queue_identity() const = 0;
    virtual nic::CompletionQueue* cq() const = 0;

    // Takes any completion except a successful shared receive. Returns whether it has made `event` of the completion.
    virtual bool on_completion(const nic::Completion& completion, LinkEvent& event) = 0;
    virtual void on_async_event(nic::AsyncEvent::Kind kind, const Error& error) = 0;
    virtual void fail(const Error& error) = 0;
    // Like fail(), and no completion of the link will be seen again.
    virtual void on_cq_lost(const Error& error) = 0;

   protected:
    ~Member() = default;

    void* context_ = nullptr;

   private:
    friend RdmaPoller;

    // The events that report() has queued. The link is in the poller's list while there is one.
    bool has_unreported_failure_ = false;
    bool has_unreported_drain_ = false;
  };

  struct CqSlot {
    std::unique_ptr<nic::CompletionQueue> cq;
    std::size_t size = 0;
    std::atomic<std::size_t> free_cqes = 0;  // entries that no link has reserved
    std::size_t links = 0;                   // guarded by the mutex

    // Any thread. Returns false, and takes none, unless `left_over` entries stay free.
    bool take(std::size_t cqes, std::size_t left_over = 0) {
      std::size_t free = free_cqes.load();
      while (free >= cqes + left_over && !free_cqes.compare_exchange_weak(free, free - cqes)) {
      }
      return free >= cqes + left_over;
    }
  };

  // Unframed links need receive queues of their own, and so have a poller of their own.
  enum class Links : std::uint8_t { framed, unframed };

  // The queue depths that the options ask for, cut down to what the device allows.
  struct Depths {
    Depths(const ProtectionDomain& domain, Links links);
    std::size_t cqes_of_idle_link() const { return idle_send + nic::QueuePair::kMaxMarkers + own_receive; }
    std::size_t further_cqes_of_busy_link() const { return send - idle_send; }

    std::uint32_t send = 0;
    std::uint32_t idle_send = 0;
    std::uint32_t shared_receive = 0;
    std::uint32_t own_receive = 0;
  };

  // Throws Error.
  RdmaPoller(std::shared_ptr<ProtectionDomain> domain, PollerHandle data_poller, Links links);

  std::size_t poll(std::span<LinkEvent> events) noexcept override;
  void replenish() noexcept override {
    if (buffers_.needs_replenishing()) repost();
  }
  void poll_all_queues_next() noexcept override { must_poll_all_ = true; }
  int descriptor() const noexcept override { return channel_->descriptor(); }
  bool arm() noexcept override;
  void consume_events() noexcept override;
  std::optional<MemoryKey> key_of(const Block& block) noexcept override { return keys_.find(block); }
  Scratch take_scratch() override;

  // Any thread may call this group.
  ProtectionDomain& domain() const { return *domain_; }
  const PollerHandle& data_poller() const { return data_poller_; }
  bool is_for_unframed_links() const { return link_kind_ == Links::unframed; }
  const Depths& depths() const { return depths_; }
  std::size_t scratch_size() const { return reserved_scratch_[0]->capacity; }
  // A failure may have cost the poller some of its buffers. The poller is then given no new link.
  bool refuses_new_links() const { return refuses_new_links_.load(); }
  void refuse_new_links() { refuses_new_links_.store(true); }
  // Hands the event to the data poller.
  void post_event(nic::AsyncEvent event);
  // A link has enough of a CQ for all its requests to flush at once, because an overrun would fail every link on that
  // CQ. This reserves what an idle link needs, and a busy link takes more from the slot. Throws Error.
  CqSlot& reserve_cqes();
  void release_cqes(CqSlot& slot) noexcept;

  // The links call this group, on the data poller.
  void attach(Member& link);  // throws std::bad_alloc
  void detach(Member& link) noexcept;
  // Queues a `failed` or `drained` event that comes from no completion.
  void report(LinkEvent::Kind kind, Member& link) noexcept;
  // Returns null unless that link is attached.
  Member* find_link(std::uint32_t qp_number, const void* identity);
  LocalKeys& keys() { return keys_; }
  ReceiveBuffers& buffers() { return buffers_; }

 private:
  // An entry of the cache of `links_`.
  struct RecentLink {
    std::uint64_t qp_number = ~std::uint64_t{0};
    void* context = nullptr;
    Member* link = nullptr;
  };

  std::list<CqSlot>::iterator add_cq();
  Member* find_link(std::uint32_t qp_number);
  RecentLink& recent_link(std::uint32_t qp_number) { return recent_links_[qp_number % recent_links_.size()]; }
  std::size_t poll_one(nic::CompletionQueue& cq, std::span<LinkEvent> events);
  [[gnu::noinline]] std::size_t poll_several(std::span<LinkEvent> events);
  [[gnu::noinline]] std::size_t take_batch(nic::CompletionQueue& cq, int polled, std::span<LinkEvent> events);
  bool make_plain_event(const nic::Completion& completion, LinkEvent& event);
  bool make_event(const nic::Completion& completion, LinkEvent& event);
  std::size_t take_reports(std::span<LinkEvent> events);
  void on_event(const nic::AsyncEvent& event);
  [[gnu::noinline]] void repost() noexcept;
  // Stops polling `cq`, and fails the links on it. Null stands for every CQ.
  [[gnu::cold]] void lose_cq(const nic::CompletionQueue* cq, const char* why, const char* prefix = "") noexcept;

  const std::shared_ptr<ProtectionDomain> domain_;
  const PollerHandle data_poller_;
  const Links link_kind_;
  const Depths depths_;
  LocalKeys keys_;
  std::array<BlockRef, 4> reserved_scratch_;
  const std::unique_ptr<nic::CompletionChannel> channel_;
  std::mutex cq_slots_mutex_;
  std::list<CqSlot> cq_slots_;
  ReceiveBuffers buffers_;
  std::atomic<bool> refuses_new_links_{false};

  // Only the data poller uses the remaining members.
  nic::CompletionQueue* sole_cq_ = nullptr;  // set while there is one CQ to poll and no report to deliver
  std::vector<nic::CompletionQueue*> polled_cqs_;
  std::vector<const nic::CompletionQueue*> lost_cqs_;  // has room for every polled CQ
  bool has_lost_all_cqs_ = false;
  std::size_t busiest_cq_ = 0;  // this and the next are indexes into `polled_cqs_`
  std::size_t round_robin_cq_ = 0;
  std::uint32_t polls_ = 0;
  bool must_poll_all_ = false;
  std::unordered_map<std::uint32_t, Member*> links_;  // by QP number
  std::array<RecentLink, 256> recent_links_;
  boost::intrusive::list<Member, boost::intrusive::constant_time_size<false>> reports_;
  std::array<nic::Completion, kMaxEvents> batch_{};
};

}  // namespace cqpoll::detail
