#include "transport/backends/rdma/unframed_pool_share.h"

#include <pthread.h>

#include <atomic>

#include "cqpoll/error.h"
#include "cqpoll/memory.h"

namespace cqpoll::detail {
namespace {

constinit std::atomic<std::size_t> bytes_of_unframed_links{0};

// A forked child has a pool of its own.
[[maybe_unused]] const int resets_in_child = ::pthread_atfork(nullptr, nullptr, [] { bytes_of_unframed_links = 0; });

}  // namespace

UnframedPoolShare::UnframedPoolShare(std::size_t bytes) : bytes_(bytes) {
  if (bytes == 0 || bytes_of_unframed_links.fetch_add(bytes) + bytes <= pool_usage().limit / 2) return;
  bytes_of_unframed_links -= bytes;
  throw Error(std::make_error_code(std::errc::not_enough_memory),
              "connections that need all their buffers posted have half of the pool; raise --urma_pool_limit_mb, or "
              "lower --urma_rq_size");
}

UnframedPoolShare::~UnframedPoolShare() {
  if (!generation_.is_inherited()) bytes_of_unframed_links -= bytes_;
}

}  // namespace cqpoll::detail
