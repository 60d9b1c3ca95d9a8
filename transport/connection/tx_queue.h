#pragma once

#include <cstddef>
#include <cstdint>

#include "cqpoll/message.h"
#include "transport/lane/lane_owner.h"
#include "transport/memory/ring.h"

namespace cqpoll::detail {

// The messages that wait for a lane, in order. The queue cuts them into frames as the lane asks for them. Only the
// connection's poller may call it.
class TxQueue final : public FrameSource {
 public:
  // What a message counts against TransportOptions::send_queue_bytes. Empty messages fill the queue too.
  static std::size_t cost_of(const Message& message) { return MessageBlocks::footprint(message) + sizeof(Message); }

  bool empty() const { return messages_.empty(); }
  std::size_t size() const { return messages_.size(); }
  // The sum of the messages' costs.
  std::size_t bytes() const { return bytes_; }
  // The bytes that the messages would take as frames, if none had to be split.
  std::size_t frame_bytes() const { return payload_bytes_ + size() * sizeof(FrameHeader); }
  bool has_message_above(std::size_t size) const;

  // Throws std::bad_alloc, and the message is then left as it was.
  void push(Message&& message) {
    const std::size_t cost = cost_of(message);
    const std::size_t size = message.size();
    messages_.push(std::move(message));
    bytes_ += cost;
    payload_bytes_ += size;
  }
  // Frees the space of an empty queue, if there is room for more than that many messages.
  void shrink_above(std::size_t messages) { messages_.shrink_above(messages); }
  // For the request or the reply of a one-sided operation that the peer's poller carries out.
  void push_operation(Message&& message);
  std::size_t operations() const { return operations_; }
  // Drops the user's messages that have not begun to go out. Returns how many.
  std::size_t cancel_waiting();

  // The end of stream goes out behind the queued messages. Only operations may be pushed afterwards.
  void push_end() {
    if (end_ == End::none) end_ = End::queued;
  }
  bool has_written_end() const { return end_ == End::written; }

  bool has_frames() const override { return !messages_.empty() || end_ == End::queued; }
  void write_frames(PacketBuilder& builder) override;

 private:
  enum class End : std::uint8_t { none, queued, written };

  // How far the first message has been written, if it did not fit in one frame.
  struct Progress {
    bool has_begun = false;
    std::size_t piece = 0;
    std::size_t offset = 0;  // in that piece
  };

  bool write_small_message(const Message& message, PacketBuilder& builder) const;
  bool write_next_frame(const Message& message, PacketBuilder& builder);

  Ring<Message> messages_;
  std::size_t bytes_ = 0;
  std::size_t payload_bytes_ = 0;
  std::size_t operations_ = 0;
  Progress progress_;
  End end_ = End::none;
};

}  // namespace cqpoll::detail
