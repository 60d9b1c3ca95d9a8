#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/counter.h"
#include "transport/connection/handler_set.h"
#include "transport/connection/rx_streams.h"
#include "transport/lane/keepalive.h"
#include "transport/lane/lane.h"
#include "transport/lane/reassembly_budget.h"
#include "transport/lane/time_slice.h"

namespace cqpoll::detail {

// Checks the frames of a peer's packets, reassembles them into messages, and hands each message to the user's handler.
// Nothing in a frame is trusted. Only the connection's poller may call it.
class RxQueue final : public FrameSink, ReassemblyBudget::Claim {
 public:
  // Takes what arrives that is not a message for a handler.
  class Observer {
   public:
    // The peer's end of stream waits in the backlog.
    virtual void on_peer_closing() noexcept = 0;
    virtual void on_peer_end() noexcept = 0;
    // Takes the request or the reply of a one-sided operation. Throws std::bad_alloc.
    virtual Violation on_operation(Message operation) = 0;
    // A message has reached no handler, because the connection has been abandoned or after drop_messages().
    virtual void on_message_dropped() noexcept = 0;
    // The queue would now take the frame that it has refused.
    virtual void on_ready_for_frames() noexcept = 0;

   protected:
    ~Observer() = default;
  };

  RxQueue(const TransportOptions& options, ReassemblyBudget& budget, const TimeSlice& slice, HandlerSet& handlers,
          Observer& observer, Counter& bytes_received);

  // Call it for each new lane, before its first packet.
  void set_lane(const Lane& lane, bool takes_streams);
  // The stream of the latest frame.
  unsigned stream() const { return stream_; }

  Violation on_frames(Piece& frames) override;
  void on_frames_deferred(const Piece& frames) noexcept override;
  Status status() const noexcept override;

  // For a sink that finds the frames by itself. After a refusal, which status() shows, the frame must be given again.
  [[gnu::noinline]] Violation take_frame(FrameKind kind, const Piece& bytes);

  // A paused queue begins no further message.
  void set_paused(bool is_paused) noexcept;
  // Nothing more will arrive. What is in the backlog has its memory already, so it no longer waits for room.
  void on_draining() noexcept;
  // From now on, messages are dropped. Operations and the end of stream are still taken.
  void drop_messages() noexcept;
  // Drops the unfinished message, and delivers nothing more, not even the rest of the current packet.
  void discard() noexcept;
  // Call it for each tick. Returns whether the peer has stalled inside a message whose room others are waiting for.
  bool has_stalled_others(bool has_backlog);

 private:
  enum class State : std::uint8_t { between_messages, inside_message, after_end, discarding };
  enum class Refusal : std::uint8_t { none, for_room, for_pause };

  template <class Make>
  void deliver(std::size_t size, Make make);
  Violation take_loan(const Piece& bytes);
  Violation take_stream(unsigned stream, const Piece& bytes);
  Violation take_end(const Piece& bytes);
  Violation reassemble(FrameKind kind, const Piece& bytes);
  Message take_reassembled() noexcept;
  void enter(State state) noexcept;
  void end_refusal() noexcept;
  void on_room() noexcept override { end_refusal(); }

  const std::size_t max_message_size_;
  const std::size_t zero_copy_from_;
  std::size_t small_message_below_ = 0;     // such a message is copied to one block, with no reassembly
  std::size_t deliver_directly_below_ = 0;  // the same, or 0 while the state or a pause rules that out
  ReassemblyBudget& budget_;
  const TimeSlice& slice_;
  HandlerSet& handlers_;
  Observer& observer_;
  Counter& bytes_received_;
  InPlaceBlocks* in_place_ = nullptr;  // the lane owns them
  State state_ = State::between_messages;
  Refusal refusal_ = Refusal::none;
  bool is_paused_ = false;
  bool is_draining_ = false;
  bool drops_messages_ = false;
  bool takes_streams_ = false;
  std::uint8_t stream_ = 0;
  UnfinishedMessage unfinished_;
  std::unique_ptr<RxStreams> streams_;  // null until the peer uses another stream than 0
  IdleCounter stall_;
};

}  // namespace cqpoll::detail
