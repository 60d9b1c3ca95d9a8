#pragma once

#include <cstddef>
#include <cstdint>

#include "cqpoll/message.h"
#include "transport/connection/bundle.h"
#include "transport/lane/lane_owner.h"
#include "transport/memory/ring.h"

namespace cqpoll::detail {

// The messages and bundles that wait for a lane, in order. The queue cuts them into frames as the lane asks for them.
// Only the connection's poller may call it.
class TxQueue final : public FrameSource {
 public:
  // What an entry counts against TransportOptions::send_queue_bytes. Empty messages fill the queue too.
  static std::size_t cost_of(const Message& message) { return MessageBlocks::footprint(message) + sizeof(Message); }

  // From now on, pieces in these blocks are lent to the peer. The blocks must outlive the calls of write_frames().
  void lend_from(InPlaceBlocks* blocks) { in_place_ = blocks; }

  // For an unframed lane: the queue writes only its messages' bytes, and nothing for the end of stream. It must be
  // given no bundle and no operation.
  void leave_out_frames() { is_unframed_ = true; }

  bool empty() const { return entries_.empty(); }
  std::size_t size() const { return entries_.size(); }
  // The sum of the entries' costs.
  std::size_t bytes() const { return bytes_; }
  // There must be no bundle.
  bool has_message_above(std::size_t size) const;
  std::size_t front_size() const { return entries_[0].size(); }
  bool is_inside_message() const { return progress_.is_inside_message; }

  // Throws std::bad_alloc, and the message is then left as it was.
  void push(Message&& message);
  // For the request or the reply of a one-sided operation that the peer's poller carries out.
  void push_operation(Message&& message);
  std::size_t operations() const { return operations_; }

  // Moves all entries, none of which may have begun to go out. Throws std::bad_alloc.
  void move_to(TxQueue& other);

  // Whether the last entry is a bundle that still takes messages, and has room for one of that size.
  bool has_room_in_bundle(std::size_t size) const { return sizeof(FrameHeader) + size <= bundle_room_; }
  void add_to_bundle(const Piece& message) {
    const std::size_t frame_size = sizeof(FrameHeader) + message.size;
    bundle_room_ -= frame_size;
    write_frame(std::exchange(bundle_end_, bundle_end_ + frame_size), message);
  }
  // Begins a bundle that has room for a message of that size, which must be added next. Throws std::bad_alloc.
  void open_bundle(std::size_t size, const BundleLimits& limits);

  // Frees the space of an empty queue, if there is room for more than that many entries.
  void shrink_above(std::size_t entries) { entries_.shrink_above(entries); }
  // Drops the user's messages that have not begun to go out. Returns how many.
  std::size_t cancel_waiting();

  // The end of stream goes out behind the queued messages. Only operations may be pushed afterwards. Returns false
  // if it had been pushed already.
  bool push_end() {
    if (end_ != End::none) return false;
    end_ = is_unframed_ ? End::written : End::queued;
    return true;
  }
  bool has_written_end() const { return end_ == End::written; }

  bool has_frames() const override { return !entries_.empty() || end_ == End::queued; }
  std::size_t frame_bytes() const override {
    return payload_bytes_ + size() * sizeof(FrameHeader) + static_cast<std::size_t>(bundle_end_ - bundle_start_);
  }
  void write_frames(PacketBuilder& builder) override { write_frames(builder, SIZE_MAX); }
  // After the first entry, it stops before a message that is longer than `largest`.
  void write_frames(PacketBuilder& builder, std::size_t largest);

 private:
  enum class End : std::uint8_t { none, queued, written };

  // How far the first entry has been written, if it did not fit in one packet.
  struct Progress {
    bool is_inside_message = false;
    std::size_t piece = 0;
    std::size_t offset = 0;  // in that piece
  };

  void close_bundle();
  void pop(std::size_t count);
  bool write_entry(std::size_t index, PacketBuilder& builder);
  bool write_bundle(const Piece& frames, PacketBuilder& builder, bool is_first_in_packet);
  void split_frame(std::byte* frame, PacketBuilder& builder);
  bool write_message(const Message& message, PacketBuilder& builder);
  void write_bytes(const Message& message, PacketBuilder& builder);
  bool write_next_frame(const Message& message, PacketBuilder& builder);
  std::optional<Loan> next_loan(const Message& message) const;

  Ring<Message> entries_;
  // The open bundle. Its entry has a size of 0 until it is closed.
  std::byte* bundle_start_ = nullptr;
  std::byte* bundle_end_ = nullptr;
  std::size_t bundle_room_ = 0;
  std::size_t recent_bundle_size_ = 0;

  std::size_t bytes_ = 0;
  std::size_t payload_bytes_ = 0;
  std::size_t operations_ = 0;
  Progress progress_;
  End end_ = End::none;
  bool is_unframed_ = false;
  InPlaceBlocks* in_place_ = nullptr;
};

}  // namespace cqpoll::detail
