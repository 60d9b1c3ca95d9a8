#pragma once

#include <infiniband/verbs.h>

#include <string>
#include <tuple>

namespace cqpoll::detail {

// What speaks for a GID of a RoCE port.
struct GidRank {
  explicit GidRank(const ibv_gid_entry& entry);
  // In order of weight.
  auto rank() const { return std::tuple(is_routable, is_own, is_v2, is_v4); }
  std::string describe() const;

  bool is_routable = false;
  bool is_own = false;
  bool is_v2 = false;
  bool is_v4 = false;
};

}  // namespace cqpoll::detail
