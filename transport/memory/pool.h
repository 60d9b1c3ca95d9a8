#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "cqpoll/poller.h"
#include "transport/memory/block.h"

// The process's buffer pool: regions that devices register, cut into blocks whose sizes are powers of two. The pool is
// never destroyed, so a message may outlive everything else. Any thread may call all of this.
namespace cqpoll::detail {

// For a buffer that a back end cannot work without. The block may come from the part of the pool that messages may not
// use. A data poller must not call this. Throws Error at the pool's limit.
BlockRef allocate_reserved_block(std::size_t bytes);

// A region's start and length are multiples of the page size.
std::span<std::byte> pool_region(std::uint32_t index);

// While a PoolGrower exists, its poller maps the pool's new regions, so that other pollers need no system call.
class PoolGrower {
 public:
  explicit PoolGrower(PollerHandle poller);
  PoolGrower(const PoolGrower&) = delete;
  ~PoolGrower();

 private:
  const PollerHandle poller_;
};

}  // namespace cqpoll::detail
