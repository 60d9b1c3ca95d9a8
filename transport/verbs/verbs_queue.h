#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <list>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "transport/backend.h"
#include "transport/verbs/verbs_device.h"

namespace cqpoll::detail {

class VerbsLink;

// A failed completion promises little more than its wr_id, so that says what the request was.
struct WorkId {
  enum class Kind : std::uint32_t { receive, send, marker };

  std::uint32_t value;  // a receive's slot, or a packet's number
  Kind kind;
};

// One poller's completion queue, completion channel and shared receive queue.
class VerbsQueue final : public Queue, public std::enable_shared_from_this<VerbsQueue> {
 public:
  // A completion queue, and how much of it no link has reserved.
  struct Completions {
    CqHandle cq;
    std::size_t room = 0;
    bool failed = false;
  };

  // An asynchronous event. `subject` is only compared, as the object may be gone.
  struct News {
    ibv_event_type type{};
    std::uint32_t qpn = 0;
    const void* subject = nullptr;
  };

  VerbsQueue(std::shared_ptr<VerbsDevice> device, PollerHandle poller);

  std::unique_ptr<Link> make_link() override;
  std::size_t poll(std::span<LinkEvent> events) noexcept override;
  void replenish() noexcept override;
  int descriptor() const noexcept override { return channel_->fd; }
  bool arm() noexcept override;
  void consume_events() noexcept override;

  // Any thread.
  VerbsDevice& device() const { return *device_; }
  ibv_srq* srq() const { return srq_.get(); }
  void tell(News news);
  // Room for every request of one link to flush at once, as an overrun would fail all links on the queue.
  Completions& reserve_room();
  void release_room(Completions& completions) noexcept;

  // The poller.
  void attach(VerbsLink& link, ibv_cq* cq);
  void detach(VerbsLink& link) noexcept;
  void report(LinkEvent event) { reports_.push_back(event); }
  std::uint32_t key_of(std::uint32_t region) {
    return region < keys_.size() && keys_[region] != kNoKey ? static_cast<std::uint32_t>(keys_[region])
                                                            : learn_key(region);
  }

 private:
  static constexpr std::size_t kRepostBatch = 16;
  static constexpr std::uint64_t kNoKey = ~std::uint64_t{0};

  std::size_t link_reservation() const { return device_->options().sq_size + 1; }  // and the marker
  Completions& add_completions();
  std::uint32_t learn_key(std::uint32_t region);
  void post_receives(std::size_t count);
  VerbsLink* find_link(std::uint32_t qpn);
  bool translate(const ibv_wc& completion, LinkEvent& event);
  std::size_t take_reports(std::span<LinkEvent> events);
  void hear(const News& news);
  void fail_links(const ibv_cq* only_on, const Error& error);

  const std::shared_ptr<VerbsDevice> device_;
  const PollerHandle poller_;
  std::vector<BlockRef> buffers_;  // by slot; declared before the queues, which must be destroyed first
  const ChannelHandle channel_;
  SrqHandle srq_;
  std::mutex completions_mutex_;
  std::list<Completions> completions_;

  // The poller's.
  std::vector<ibv_cq*> polled_;
  std::size_t next_polled_ = 0;
  std::vector<std::uint32_t> empty_slots_;
  std::vector<std::uint64_t> keys_;
  std::unordered_map<std::uint32_t, VerbsLink*> links_;
  std::uint32_t last_qpn_ = 0;
  VerbsLink* last_link_ = nullptr;
  std::deque<LinkEvent> reports_;  // events that came from no completion
  std::array<ibv_wc, kMaxEvents> batch_{};
};

}  // namespace cqpoll::detail
