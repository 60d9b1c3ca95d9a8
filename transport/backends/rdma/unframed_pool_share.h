#pragma once

#include <cstddef>

#include "cqpoll/process.h"

namespace cqpoll::detail {

// An unframed link keeps all its receives posted, however idle it is. So that idle peers cannot starve the rest of the
// process, all such links together get at most half of the pool. Any thread may make and destroy a share.
class UnframedPoolShare {
 public:
  // Throws Error.
  explicit UnframedPoolShare(std::size_t bytes);
  UnframedPoolShare(const UnframedPoolShare&) = delete;
  ~UnframedPoolShare();

 private:
  const std::size_t bytes_;
  const ForkGeneration generation_;
};

}  // namespace cqpoll::detail
