#pragma once

#include <deque>
#include <functional>

#include "transport/bulk/link_maker.h"
#include "transport/bulk/rail_lane.h"
#include "transport/bulk/rail_search.h"

namespace cqpoll::detail {

// The lanes of a connection that uses batches or has failover. Slices never share a lane with the messages, because a
// stale key ends the lane that it is used on. The client makes the lanes, and either side may end one.
//
// What was posted on a lane that has failed is posted again only after both sides have destroyed their links, so that
// none of it can arrive late. The two sides tell each other in notes, which go out on all the lanes at once, because
// the socket of the hellos may depend on the NIC that has failed.
//
// Only the connection's poller may call this class.
class RailSet final : RailLane::Observer, Checked {
 public:
  class Observer {
   public:
    virtual void on_slice_done(const Slice& slice) noexcept = 0;
    virtual void on_slice_lost(const Slice& slice) noexcept = 0;
    virtual void on_check() noexcept = 0;
    // The messages move to that lane. Returns whether frames were being sent on the earlier lane; if so, none may be
    // sent until on_earlier_lane_gone().
    virtual bool on_message_lane_replaced(std::shared_ptr<Lane> lane) noexcept = 0;
    virtual void on_earlier_lane_gone(std::uint32_t packets_received_by_peer) noexcept = 0;
    // The lane of the messages has failed, and cannot be replaced.
    virtual void on_last_lane_failed() noexcept = 0;
    // After close(): is_empty() has become true.
    virtual void on_rails_gone() noexcept = 0;
    // For the log. Throws std::bad_alloc.
    virtual void report(const std::string& event) = 0;

   protected:
    ~Observer() = default;
  };

  // This object must be a part of `connection`, which must stay in its shard until is_empty(). `first_lane` is up, and
  // carries the messages. Throws std::bad_alloc.
  RailSet(Shard& shard, LaneOwner& connection, Observer& observer, LinkMaker& link_maker,
          const TransportOptions& options, const std::shared_ptr<Lane>& first_lane);

  // Any thread may read them.
  const RailRecords& records() const { return records_; }

  // rail_set.cc

  // These three pass on what the lane of the messages tells the connection. The first throws std::bad_alloc.
  Violation on_note(std::string_view bytes) override;
  void on_message_pong() noexcept;
  // Returns false if the connection has to end.
  bool on_message_lane_failure() noexcept;
  // Ends all lanes but that of the messages. Their slices come back as lost.
  void close() noexcept;
  bool is_empty() const { return lanes_.empty(); }
  // Whether a device may still work on a lane that the messages have left.
  bool has_earlier_message_lane() const;

  // rail_set_making.cc. Without failover, no rail is made before this call. Throws std::bad_alloc.
  void want_rails();

  // rail_set_slices.cc

  bool can_carry(const BatchRun& batch) const;
  // Returns false if no lane has room for it. Throws std::bad_alloc.
  bool post_slice(BatchRun& batch);
  // Hands back the slices that have ended.
  void collect_slices() noexcept;
  // Call it after posting.
  void ask_for_receipts() noexcept;
  // Whether a write of a batch that has failed may still land. A later write must not start meanwhile.
  bool has_abandoned_writes() const;

 private:
  using State = RailLane::State;
  using Made = std::shared_ptr<LinkMaker::Made>;

  // The lane that the client is making.
  struct Attempt {
    std::uint32_t number = 0;
    RailSearch::Choice choice;
    bool is_for_messages = false;
    bool has_peer_destroyed = false;
    Made offered{};  // only while the server's answer is due
  };

  bool is_client() const { return config_.role == Lane::Role::client; }
  template <class Step>
  void run(Step step) noexcept {
    if (!unless_out_of_memory(step)) connection_.on_out_of_memory();
  }

  // rail_set.cc
  void send(RailNote note);
  void send_oldest_note() noexcept;
  Violation take_note(const RailNote& note);
  Violation on_peer_destroyed(const RailNote& note);
  RailLane* find(std::uint32_t number) const;
  std::vector<Rail> rails_up() const;
  void on_proved(RailLane& lane) override;
  void move_messages_to(RailLane& lane);
  void on_pong(RailLane& lane, std::optional<std::uint32_t> note) noexcept override;
  void on_failure(RailLane& lane, const Error& cause) noexcept override;
  void give_up(RailLane& lane, const Error& cause);
  void end_lane(RailLane& lane) noexcept;
  bool can_replace_message_lane() const;
  void on_destroyed(RailLane& lane) noexcept override;
  void forget_if_gone(RailLane& lane);

  // rail_set_checks.cc
  void check() noexcept override;
  void check_lane(RailLane& lane);
  void check_wait_for_peer(RailLane& lane);

  // rail_set_making.cc
  void run_blocking(std::function<void()> work, std::function<void(const Error&)> next);
  Made new_slot_for_link() const;
  void connect(Link& link, const std::string& peer_address) const;
  void continue_search();
  std::optional<RailSearch::Choice> choose_for_messages() const;
  void offer(Attempt attempt);
  Violation on_answer(const RailNote& note);
  void on_attempt_failed(NicSet peers);
  Violation on_offer(const RailNote& note);
  bool start_lane(LinkMaker::Made& made, const RailNote& peer, bool is_for_messages);

  // rail_set_slices.cc
  void on_slices_acknowledged() noexcept override { shard_.schedule_transmit(connection_); }
  void collect_slices_of(RailLane& lane) noexcept;

  Shard& shard_;
  LaneOwner& connection_;
  Observer& observer_;
  LinkMaker& link_maker_;
  const TransportOptions& options_;
  const Lane::Config config_;  // this and the next are the first lane's
  const std::uint32_t packet_bytes_;
  const LinkMaker::Nics nics_;  // those that this connection may use
  RailRecords records_;

  std::vector<std::shared_ptr<RailLane>> lanes_;  // until both sides have destroyed their links
  RailLane* message_lane_ = nullptr;
  bool is_message_lane_lost_ = false;  // it has failed or fallen silent, and waits to be replaced
  bool has_message_lane_failed_ = false;
  unsigned short_lived_message_lanes_ = 0;  // in a row
  int checks_until_silent_ = kChecksPerRailTimeout;
  bool is_closed_ = false;

  // Each side has one note under way at a time.
  std::deque<std::string> notes_;
  std::uint32_t notes_confirmed_ = 0;
  std::uint32_t notes_received_ = 0;

  bool wants_rails_ = false;
  std::size_t max_rails_;
  std::uint32_t latest_lane_ = 0;
  RailSearch search_;
  std::optional<Attempt> attempt_;
  std::optional<Rail> failed_for_messages_;  // the latest such attempt
  bool has_failed_for_messages_since_check_ = false;
  bool is_answering_ = false;
  std::atomic<bool> has_lost_a_step_{false};  // a blocking thread had no memory to report back
};

}  // namespace cqpoll::detail
