#pragma once

#include <list>

#include "transport/backends/rdma/urma/urma_context.h"

// Memory as URMA knows it. A remote key is a segment's token id above its token.
namespace cqpoll::detail {

// As Port::register_memory().
std::unique_ptr<nic::MemoryRegion> register_segment(const UrmaContext& context, std::span<std::byte> bytes,
                                                    std::optional<Access> remote);

// The segments of one peer that were used last. The poller's alone; on udma an import makes no system call.
class ImportedSegments {
 public:
  // Valid for the next RmaRequest::kMaxOutstanding calls. Throws Error.
  urma_target_seg_t* find(const UrmaContext& context, const urma_jetty_id_t& peer, const RemoteRegion& region);

 private:
  struct Imported {
    RemoteRegion region;
    UrmaHandle<urma_target_seg_t, urma_unimport_seg> segment;
  };

  std::list<Imported> recent_;  // the latest first
};

}  // namespace cqpoll::detail
