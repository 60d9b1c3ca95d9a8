#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "mock_verbs/engine/arena.h"

namespace cqpoll::mock {

// This process's mapping of one arena, its own or a peer's. An arena is far larger than most processes need, and
// sanitizers and Valgrind allow little address space, so each extent is mapped on first use. Any thread may call it.
class ArenaMapping {
 public:
  // Throws if the first extent cannot be mapped.
  ArenaMapping(const Fabric& fabric, std::uint32_t slot) : fabric_(fabric), slot_(slot) { map(0); }
  ArenaMapping(const ArenaMapping&) = delete;
  ~ArenaMapping() {
    for (const std::atomic<std::byte*>& extent : extents_) const Mapping unmapped(extent.load(), {kExtentBytes});
  }

  Arena& arena() { return *at<Arena>(0); }

  // Throws if the extent that holds `offset` cannot be mapped.
  template <class T>
  T* at(Offset offset) {
    const std::size_t index = offset / kExtentBytes % kArenaExtents;
    std::byte* const extent = extents_[index].load();
    return reinterpret_cast<T*>((extent != nullptr ? extent : map(index)) + offset % kExtentBytes);
  }

 private:
  [[gnu::cold]] std::byte* map(std::size_t index) {
    Mapping fresh = fabric_.map_extent(slot_, index);
    std::byte* present = nullptr;
    if (!extents_[index].compare_exchange_strong(present, static_cast<std::byte*>(fresh.get()))) return present;
    return static_cast<std::byte*>(fresh.release());
  }

  const Fabric& fabric_;
  const std::uint32_t slot_;
  std::array<std::atomic<std::byte*>, kArenaExtents> extents_{};
};

}  // namespace cqpoll::mock
