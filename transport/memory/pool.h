#pragma once

#include <chrono>
#include <cstddef>
#include <memory>

#include "runtime/blocking_pool.h"
#include "transport/memory/block.h"
#include "transport/memory/region.h"

// The process's buffer pool: regions that devices register, cut into blocks whose sizes are powers of two. What does
// not fit in the pool's limit goes to overflow regions, which no device registers. The pool is never destroyed, so a
// message may outlive everything else. Any thread may call all of this.
namespace cqpoll::detail {

// For a buffer that a back end cannot work without. The block may come from the part of the pool that messages may not
// use. A data poller must not call this. Throws Error at the pool's limit.
BlockRef allocate_reserved_block(std::size_t bytes);

// Returns null if the region has been retired.
std::shared_ptr<Region> pool_region(RegionId id);

// Call this once in each interval. It retires the regions that have been idle for a whole interval, and has `blocking`
// unmap them. Several transports may call it, and the extra calls do nothing. Throws std::bad_alloc.
inline constexpr std::chrono::seconds kTrimInterval{1};
void trim_pool(const BlockingPool& blocking);

// While a PoolGrower exists, its threads map the pool's new regions, so that pollers need no system call.
class PoolGrower {
 public:
  explicit PoolGrower(BlockingPool blocking);
  PoolGrower(const PoolGrower&) = delete;
  ~PoolGrower();

 private:
  const BlockingPool blocking_;
};

}  // namespace cqpoll::detail
