#pragma once

#include <list>

#include "transport/backends/rdma/urma/urma_context.h"

// Segments, which are URMA's memory regions. A remote key has the segment's token id in its upper 32 bits, and the
// token in its lower 32 bits.
namespace cqpoll::detail {

// See nic::Port::register_memory().
std::unique_ptr<nic::MemoryRegion> register_segment(const UrmaContext& context, std::span<std::byte> bytes,
                                                    std::optional<Access> remote);

// A cache of the most recently used segments of one peer. Only the data poller may call it. Importing there is cheap,
// because on udma an import makes no system call.
class ImportedSegments {
 public:
  // Imports the segment if it is not in the cache. The result stays valid for the next RmaChain::kMaxOutstanding
  // calls. Throws Error.
  urma_target_seg_t* find(const UrmaContext& context, const urma_jetty_id_t& peer, const RemoteRegion& region);

 private:
  struct Imported {
    RemoteRegion region;
    UrmaHandle<urma_target_seg_t, urma_unimport_seg> segment;
  };

  std::list<Imported> recent_;  // the most recently used first
};

}  // namespace cqpoll::detail
