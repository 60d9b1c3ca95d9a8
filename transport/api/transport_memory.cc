// How a transport registers and exposes a user's memory.
#include "cqpoll/transport.h"
#include "runtime/topology.h"
#include "transport/setup/option_ranges.h"
#include "transport/setup/transport_core.h"

namespace cqpoll {
namespace {

detail::MemoryRange range_of(const GpuBuffer& buffer) {
  const bool has_pointer = buffer.pointer != nullptr;
  if (has_pointer == (buffer.dma_buf >= 0) || (has_pointer && buffer.offset != 0) || buffer.size == 0) {
    throw Error(Errc::invalid_option, "a GpuBuffer needs a size, and either a pointer or a dma_buf with its offset");
  }
  auto* start = has_pointer ? static_cast<std::byte*>(buffer.pointer) : reinterpret_cast<std::byte*>(buffer.offset);
  return {{start, buffer.size}, true, buffer.dma_buf, buffer.numa_node};
}

}  // namespace

Memory Transport::register_memory(std::span<std::byte> bytes, std::function<void()> on_release) const {
  return register_range({bytes}, std::move(on_release));
}

Memory Transport::register_gpu_memory(const GpuBuffer& buffer, std::function<void()> on_release) const {
  return register_range(range_of(buffer), std::move(on_release));
}

Exposure Transport::expose(std::span<std::byte> bytes, Access access) const { return expose_range({bytes}, access); }

Exposure Transport::expose_gpu_memory(const GpuBuffer& buffer, Access access) const {
  return expose_range(range_of(buffer), access);
}

// The node is asked for after the registration, which has given the memory its pages.
Memory Transport::register_range(const detail::MemoryRange& range, std::function<void()> on_release) const {
  const detail::LibraryCallGuard guard;
  core_->require_running("cannot register memory");
  detail::MemoryRegions regions = core_->devices().register_memory(range, std::nullopt);
  detail::MemoryRange placed = range;
  if (!range.is_on_gpu && regions.size() > 1) placed.numa_node = detail::numa_node_of_page(range.bytes.data());
  Memory memory;
  memory.core_ = std::make_shared<detail::MemoryCore>(detail::make_guarded<detail::RegisteredMemory>(
      placed, std::move(regions), core_->blocking(), std::move(on_release)));
  detail::join_current_scope(memory.core_);
  return memory;
}

Exposure Transport::expose_range(const detail::MemoryRange& range, Access access) const {
  const detail::LibraryCallGuard guard;
  core_->require_running("cannot expose memory");
  detail::in_range("access", access, {1, 3});
  detail::MemoryRegions regions = core_->devices().register_memory(range, access);
  Exposure exposure;
  exposure.core_ = std::make_shared<detail::ExposureCore>(core_->exposures, range, std::move(regions), access);
  core_->exposures->add(exposure.core_);
  detail::join_current_scope(exposure.core_);
  return exposure;
}

}  // namespace cqpoll
