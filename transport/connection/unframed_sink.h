#pragma once

#include <array>
#include <cstdint>

#include "transport/connection/rx_queue.h"
#include "transport/wire/foreign_wire.h"

namespace cqpoll::detail {

// Finds the messages in the bytes of an unframed lane, and gives them to the RxQueue as frames. So they are limited,
// paused and reassembled as on cqpoll's own wire. Only the connection's poller may call it.
class UnframedSink final : public FrameSink {
 public:
  UnframedSink(const ForeignWire& wire, RxQueue& queue, const TimeSlice& slice, std::size_t max_message_size)
      : wire_(wire), queue_(queue), slice_(slice), max_message_size_(max_message_size) {}

  Violation on_frames(Piece& bytes) override;
  void on_frames_deferred(const Piece& /*bytes*/) noexcept override {}
  Status status() const noexcept override { return queue_.status(); }

 private:
  Violation read_header(const Piece& bytes);

  const ForeignWire& wire_;
  RxQueue& queue_;
  const TimeSlice& slice_;
  const std::size_t max_message_size_;
  std::array<std::byte, ForeignWire::kLongestHeader> header_{};
  std::uint64_t taken_ = 0;  // the bytes of the current message that the queue has
  std::uint64_t size_ = 0;   // of that message; 0 until its header is whole
};

}  // namespace cqpoll::detail
