#include "transport/connection/unframed_sink.h"

#include <algorithm>

namespace cqpoll::detail {

Violation UnframedSink::on_frames(Piece& bytes) {
  do {
    if (const Violation violation = size_ == 0 ? read_header(bytes) : nullptr) return violation;
    const bool is_last = size_ != 0 && size_ - taken_ <= bytes.size;
    const std::size_t length = is_last ? size_ - taken_ : bytes.size;
    const FrameKind kind = is_last ? FrameKind::last : FrameKind::part;
    if (const Violation violation = queue_.take_frame(kind, {bytes.block, bytes.data, length})) return violation;
    if (queue_.status() >= Status::refuses_for_room) break;
    taken_ += length;
    if (is_last) taken_ = size_ = 0;
    bytes.data += length;
    bytes.size -= length;
  } while (bytes.size != 0 && !slice_.interrupts_packet());
  return nullptr;
}

Violation UnframedSink::read_header(const Piece& bytes) {
  const std::size_t missing = wire_.header_bytes - taken_;
  std::copy_n(bytes.data, std::min(missing, bytes.size), &header_[taken_]);
  if (bytes.size < missing) return nullptr;
  size_ = wire_.message_size(header_.data());
  if (size_ == 0) return "a message does not begin with its header";
  return size_ > max_message_size_ ? "a message is above this side's max_message_size" : nullptr;
}

}  // namespace cqpoll::detail
