#pragma once

#include <sys/socket.h>

#include <map>
#include <mutex>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "runtime/random.h"
#include "transport/backend_api/link.h"
#include "transport/backends/shm/doorbell.h"

namespace cqpoll::detail {

// One data poller's shared-memory links. It looks at the rings of the busy links in turn. A link that has fallen idle
// is parked: its ring is left alone until the peer rings the doorbell.
class ShmPoller final : public LinkPoller {
 public:
  // What the poller needs of a link.
  class Member {
   public:
    // Fills in events, and returns how many.
    virtual std::size_t report(std::span<LinkEvent> events) noexcept = 0;
    // Asks the peer to ring the doorbell for each packet from now on. Returns false if the link has an event already.
    virtual bool park() noexcept = 0;
    virtual void unpark() noexcept = 0;

   protected:
    ~Member() = default;

   private:
    friend ShmPoller;

    std::uint64_t last_event_at_ = 0;  // as counted by `polls_`
    std::uint32_t events_in_a_row_ = 0;
    bool is_polled_ = false;
  };

  // Throws Error.
  explicit ShmPoller(ShmSettings settings) : settings_(std::move(settings)) {}

  std::size_t poll(std::span<LinkEvent> events) noexcept override;
  void replenish() noexcept override {}
  void poll_all_queues_next() noexcept override { must_poll_all_ = true; }
  int descriptor() const noexcept override { return epoll_.get(); }
  bool arm() noexcept override;
  void consume_events() noexcept override;
  // The links have send buffers, so these two are never needed.
  std::optional<MemoryKey> key_of(const Block& /*block*/) noexcept override { return std::nullopt; }
  Scratch take_scratch() override { return {}; }

  // Any thread may call this group.
  const ShmSettings& settings() const { return settings_; }
  std::uint64_t id() const { return id_; }
  // For the links' RingWriters, which use it only on the data poller.
  std::size_t& buffer_bytes() { return buffer_bytes_; }
  // Returns the doorbell that the process knows by that number, or else the one that `make` returns.
  std::shared_ptr<Doorbell> doorbell_for(const ucred& peer, std::uint64_t number,
                                         const std::function<std::shared_ptr<Doorbell>()>& make);

  // The links call this group, on the data poller.
  void attach(Member& link, Doorbell& doorbell, std::uint32_t bit);  // throws Error and std::bad_alloc
  void detach(Member& link, Doorbell& doorbell, std::uint32_t bit) noexcept;
  // Has a later poll() ask the link for its events.
  void schedule(Member& link) noexcept {
    if (!std::exchange(link.is_polled_, true)) polled_.push_back(&link);
  }

 private:
  struct Peer {
    Doorbell* doorbell;
    std::unordered_multimap<std::uint32_t, Member*> links;  // by bit
  };

  bool has_many_links() const;
  void answer(const Peer& peer) noexcept;
  std::size_t poll_links(std::span<LinkEvent> events, std::size_t most_links) noexcept;
  void note_event(Member& link) noexcept;
  bool is_idle(const Member& link) const;

  const ShmSettings settings_;
  const std::uint64_t id_ = random_bits();
  const UniqueFd epoll_ = make_epoll();
  std::mutex doorbells_mutex_;
  std::map<std::tuple<uid_t, pid_t, std::uint64_t>, std::weak_ptr<Doorbell>> doorbells_;

  // Only the data poller uses the remaining members.
  std::vector<Peer> peers_;
  std::vector<Member*> polled_;  // has room for every link
  std::size_t links_ = 0;
  std::size_t buffer_bytes_ = 0;
  std::size_t next_peer_ = 0;
  std::size_t next_link_ = 0;
  std::uint64_t polls_ = 0;
  bool must_poll_all_ = false;
};

}  // namespace cqpoll::detail
