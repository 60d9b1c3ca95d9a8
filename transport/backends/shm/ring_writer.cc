#include "transport/backends/shm/ring_writer.h"

namespace cqpoll::detail {

// The buffer gets room for twice the packet, so that steady traffic makes no system call when its packets vary. If the
// host has no pages, the buffer stays as it is: a link can work with its slots alone.
void RingWriter::grow_buffer(std::size_t wanted) noexcept {
  constexpr std::size_t kFirstPage = 4096;
  const std::size_t end = *poller_bytes_ < kBudgetBytes ? std::bit_ceil(PacketRing::kBufferOffset + 2 * wanted) : 0;
  const std::size_t grown = std::min(std::max(end, kFirstPage) - PacketRing::kBufferOffset, PacketRing::kBufferBytes);
  std::uint32_t& size = buffer_sizes_[ring_.next_buffer];
  if (grown <= size || !SharedMemory::allocate({ring_.buffer(), grown})) return;
  *poller_bytes_ += grown - size;
  size = static_cast<std::uint32_t>(grown);
}

void RingWriter::release_idle_buffers() noexcept {
  if (std::exchange(has_written_buffer_, false) || std::ranges::max(buffer_sizes_) == 0) return;
  SharedMemory::release({ring_.buffers, PacketRing::kAllBufferBytes});
  leave_budget();
}

void RingWriter::leave_budget() noexcept {
  for (std::uint32_t& size : buffer_sizes_) *poller_bytes_ -= std::exchange(size, 0);
}

}  // namespace cqpoll::detail
