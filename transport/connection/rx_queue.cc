#include "transport/connection/rx_queue.h"

#include <algorithm>

namespace cqpoll::detail {

RxQueue::RxQueue(const TransportOptions& options, ReassemblyBudget& budget, const TimeSlice& slice,
                 HandlerSet& handlers, Observer& observer, Counter& bytes_received)
    : max_message_size_(options.max_message_size),
      zero_copy_from_(zero_copy_threshold(options)),
      budget_(budget),
      slice_(slice),
      handlers_(handlers),
      observer_(observer),
      bytes_received_(bytes_received) {}

void RxQueue::set_lane(const Lane& lane, bool takes_streams) {
  takes_streams_ = takes_streams;
  const std::size_t copied_below = lane.limits().has_own_buffers ? SIZE_MAX : zero_copy_from_;
  small_message_below_ = std::min({copied_below, max_message_size_ + 1, kLargestBlock});
  in_place_ = lane.in_place_blocks().get();
  enter(state_);
}

template <class Make>
[[gnu::always_inline]] inline void RxQueue::deliver(std::size_t size, Make make) {
  bytes_received_.add(size);
  if (!handlers_.on_message(make)) [[unlikely]] {
    observer_.on_message_dropped();
  }
}

Violation RxQueue::on_frames(Piece& frames) {
  std::byte* next = frames.data;
  std::byte* const end = next + frames.size;
  do {
    if (static_cast<std::size_t>(end - next) < sizeof(FrameHeader)) return "a frame's header is cut short";
    const auto frame = load_once<FrameHeader>(next);
    std::byte* const data = next + sizeof(frame);
    if (frame.length() > static_cast<std::size_t>(end - data)) return "a frame is longer than its packet";

    if (frame.kind() == FrameKind::last && frame.length() < deliver_directly_below_) [[likely]] {
      deliver(frame.length(), [&] { return MessageBlocks::copy_of({data, frame.length()}); });
    } else {
      if (const Violation violation = take_frame(frame.kind(), {frames.block, data, frame.length()})) return violation;
      if (refusal_ != Refusal::none) break;
    }
    next = data + frame.length();
  } while (next != end && !slice_.interrupts_packet());
  frames.data = next;
  frames.size = static_cast<std::size_t>(end - next);
  return nullptr;
}

// A pause must not keep the peer from closing, so the end of stream is looked for ahead of its turn.
void RxQueue::on_frames_deferred(const Piece& frames) noexcept {
  for (std::size_t offset = 0; offset + sizeof(FrameHeader) <= frames.size;) {
    const auto frame = load<FrameHeader>(frames.data + offset);
    if (frame.kind() == FrameKind::end) observer_.on_peer_closing();
    offset += sizeof(frame) + frame.length();
  }
}

FrameSink::Status RxQueue::status() const noexcept {
  if (refusal_ == Refusal::for_room) return Status::refuses_for_room;
  if (refusal_ == Refusal::for_pause) return Status::refuses_for_pause;
  return state_ == State::inside_message ? Status::inside_message : Status::between_messages;
}

// A message that has begun is finished even during a pause, because it may hold room that other connections need.
Violation RxQueue::take_frame(FrameKind kind, const Piece& bytes) {
  if (state_ == State::discarding || refusal_ != Refusal::none) return nullptr;
  if (kind == FrameKind::loan && in_place_ != nullptr) return take_loan(bytes);
  if (kind >= FrameKind::stream && takes_streams_) {
    return take_stream(static_cast<unsigned>(kind) - static_cast<unsigned>(FrameKind::stream), bytes);
  }
  if (kind == FrameKind::last && stream_ == kBatchStream) return "a message is on the stream of the batches";
  if (kind < FrameKind::last || kind > FrameKind::operation) return "a frame is of an unknown kind";
  if (state_ == State::after_end && (kind == FrameKind::last || kind == FrameKind::end)) {
    return "a frame follows the end of the stream";
  }
  if (kind == FrameKind::end) return take_end(bytes);
  if (is_paused_ && state_ == State::between_messages && kind != FrameKind::operation) {
    refusal_ = Refusal::for_pause;
    // The message's first frame may have been waiting for room.
    if (!streams_ || !streams_->has_large_message()) budget_.release(*this);
    return nullptr;
  }

  if (const Violation violation = reassemble(kind, bytes)) return violation;
  if (refusal_ != Refusal::none) return nullptr;
  if (state_ != State::after_end) enter(kind == FrameKind::part ? State::inside_message : State::between_messages);
  if (kind == FrameKind::operation) return observer_.on_operation(take_reassembled());
  if (kind != FrameKind::last) return nullptr;
  Message message = take_reassembled();
  if (drops_messages_) {
    observer_.on_message_dropped();
  } else {
    deliver(message.size(), [&] { return std::move(message); });
  }
  return nullptr;
}

Violation RxQueue::take_loan(const Piece& bytes) {
  if (bytes.size != sizeof(Loan)) return "a loan has the wrong length";
  const auto loan = load_once<Loan>(bytes.data);
  const std::optional<Piece> lent = in_place_->piece_of(loan);
  if (!lent) return "it lends bytes that it does not have";
  const Violation violation = take_frame(FrameKind::part, *lent);
  if (refusal_ == Refusal::none) in_place_->note_borrowed(loan);
  return violation;
}

Violation RxQueue::take_stream(unsigned stream, const Piece& bytes) {
  if (stream >= kAllStreams || bytes.size != 0) return "it names a stream that does not exist";
  if (!streams_) streams_ = std::make_unique<RxStreams>();
  std::swap(unfinished_, (*streams_)[stream_]);
  stream_ = static_cast<std::uint8_t>(stream);
  std::swap(unfinished_, (*streams_)[stream_]);
  if (state_ != State::after_end) enter(unfinished_.bytes.empty() ? State::between_messages : State::inside_message);
  return nullptr;
}

Violation RxQueue::take_end(const Piece& bytes) {
  if (!unfinished_.bytes.empty() || (streams_ && streams_->has_message_of_user()) || bytes.size != 0)
    return "the stream ends inside a message";
  enter(State::after_end);
  observer_.on_peer_end();
  return nullptr;
}

Violation RxQueue::reassemble(FrameKind kind, const Piece& bytes) {
  // A `part` frame does not say whether it belongs to a message or to an operation, so it gets the larger limit.
  const std::size_t size = unfinished_.bytes.size() + bytes.size;
  if (size > (kind == FrameKind::last ? max_message_size_ : std::max(max_message_size_, kLargeAbove))) {
    return "a message is above this side's max_message_size";
  }

  if (drops_messages_ && size > kLargeAbove) return nullptr;  // too long for an operation
  const RxStreams::Load others = streams_ && size > kLargeAbove ? streams_->overlapping() : RxStreams::Load();
  if (others.size != 0 && others.size + size > max_message_size_)
    return "its unfinished messages are above this side's max_message_size together";

  // A short run is copied, so that a few bytes do not keep a whole receive buffer.
  bool must_copy = bytes.block == nullptr || bytes.size < zero_copy_from_ ||
                   (kind == FrameKind::part && bytes.size < bytes.block->capacity / 8);
  const std::size_t footprint =
      unfinished_.footprint + (must_copy ? bytes.size : MessageBlocks::added_footprint(unfinished_.bytes, bytes));
  if (kind == FrameKind::part && size > kLargeAbove && !is_draining_) {
    const ReassemblyBudget::Room room = budget_.take(*this, others.footprint + footprint);
    if (room == ReassemblyBudget::Room::none) {
      refusal_ = Refusal::for_room;
      return nullptr;
    }
    if (room == ReassemblyBudget::Room::set_aside) must_copy = true;
  }

  if (must_copy) {
    unfinished_.bytes.append(std::span<const std::byte>(bytes.data, bytes.size));
  } else {
    MessageBlocks::append_shared(unfinished_.bytes, bytes);
  }
  unfinished_.footprint = footprint;
  if (streams_ && size > kLargeAbove) streams_->large_bytes_taken += bytes.size;
  return nullptr;
}

Message RxQueue::take_reassembled() noexcept {
  if (!streams_ || !streams_->on_finished(unfinished_)) budget_.release(*this);
  unfinished_.footprint = 0;
  return std::move(unfinished_.bytes);
}

void RxQueue::enter(State state) noexcept {
  state_ = state;
  deliver_directly_below_ =
      state == State::between_messages && !is_paused_ && !drops_messages_ && stream_ != kBatchStream
          ? small_message_below_
          : 0;
}

void RxQueue::end_refusal() noexcept {
  if (std::exchange(refusal_, Refusal::none) != Refusal::none) observer_.on_ready_for_frames();
}

void RxQueue::set_paused(bool is_paused) noexcept {
  is_paused_ = is_paused;
  enter(state_);
  if (!is_paused && refusal_ == Refusal::for_pause) end_refusal();
}

void RxQueue::on_draining() noexcept {
  is_draining_ = true;
  end_refusal();
}

void RxQueue::drop_messages() noexcept {
  drops_messages_ = true;
  budget_.release(*this);
  set_paused(false);
  end_refusal();
}

void RxQueue::discard() noexcept {
  enter(State::discarding);
  streams_.reset();
  take_reassembled();
  end_refusal();
}

// A trickle counts as a stall, or one byte in each tick would hold the room for years. So does a large message
// that waits behind the small ones of other streams, or behind this side's pause.
bool RxQueue::has_stalled_others(bool has_backlog) {
  constexpr std::size_t kLeastProgress = 64 * 1024;
  const std::uint64_t progress =
      streams_ ? streams_->large_bytes_taken : bytes_received_.get() + unfinished_.bytes.size();
  const bool has_unfinished = !unfinished_.bytes.empty() || (streams_ && streams_->has_large_message());
  stall_.tick(static_cast<std::uint32_t>(progress / kLeastProgress));
  if ((has_backlog && refusal_ != Refusal::for_pause) || !has_unfinished) stall_.reset();
  return stall_.ticks() >= kTicksPerPeerTimeout && budget_.is_holding_up_others(*this);
}

}  // namespace cqpoll::detail
