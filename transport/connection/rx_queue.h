#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/counter.h"
#include "transport/connection/handler_set.h"
#include "transport/lane/lane_owner.h"

namespace cqpoll::detail {

// Checks the frames of a peer's packets, reassembles them into messages, and hands each message to the user's handler.
// Nothing in a frame is trusted. Only the connection's poller may call it.
class RxQueue final : public FrameSink {
 public:
  // Takes what arrives that is not a message.
  class Observer {
   public:
    virtual void on_peer_end() = 0;
    // Takes the request or the reply of a one-sided operation. Throws std::bad_alloc.
    virtual Violation on_operation(const Message& operation) = 0;

   protected:
    ~Observer() = default;
  };

  // `reassembly_room` counts down the bytes that the unfinished messages of all the shard's connections may take.
  RxQueue(const TransportOptions& options, std::size_t& reassembly_room, HandlerSet& handlers, Observer& observer,
          Counter& bytes_received);

  Violation on_frames(const LinkEvent& packet) override;
  // Drops the unfinished message, and delivers nothing more, not even the rest of the current packet.
  void discard();

 private:
  enum class State : std::uint8_t { between_messages, inside_message, after_end, discarding };

  void deliver(Message&& message);
  [[gnu::noinline]] Violation take_frame(FrameKind kind, const Piece& bytes);
  Violation take_end(const Piece& bytes);
  Violation reassemble(FrameKind kind, const Piece& bytes);
  Message take_reassembled();

  const std::size_t max_message_size_;
  const std::size_t zero_copy_from_;
  const std::size_t small_message_below_;  // such a message is copied to one block, with no reassembly
  std::size_t& reassembly_room_;
  HandlerSet& handlers_;
  Observer& observer_;
  Counter& bytes_received_;
  State state_ = State::between_messages;
  Message unfinished_;
};

}  // namespace cqpoll::detail
