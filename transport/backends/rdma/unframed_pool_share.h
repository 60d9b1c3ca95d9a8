#pragma once

#include <atomic>
#include <cstddef>

#include "cqpoll/error.h"
#include "cqpoll/memory.h"

namespace cqpoll::detail {

// An unframed link keeps all its receives posted, however idle it is. So that idle peers cannot starve the rest of the
// process, all such links together get at most half of the pool. Any thread may make and destroy a share.
class UnframedPoolShare {
 public:
  // Throws Error.
  explicit UnframedPoolShare(std::size_t bytes) : bytes_(bytes) {
    if (bytes == 0 || total_.fetch_add(bytes) + bytes <= pool_usage().limit / 2) return;
    total_ -= bytes;
    throw Error(std::make_error_code(std::errc::not_enough_memory),
                "connections that need all their buffers posted have half of the pool; raise --urma_pool_limit_mb, or "
                "lower --urma_rq_size");
  }
  UnframedPoolShare(const UnframedPoolShare&) = delete;
  ~UnframedPoolShare() { total_ -= bytes_; }

 private:
  static std::atomic<std::size_t> total_;  // rdma_link.cc defines it, so that each copy of the library has its own

  const std::size_t bytes_;
};

}  // namespace cqpoll::detail
