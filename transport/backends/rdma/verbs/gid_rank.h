#pragma once

#include <infiniband/verbs.h>

#include <string>
#include <tuple>

namespace cqpoll::detail {

// The properties by which one GID of a RoCE port is preferred to another.
struct GidRank {
  explicit GidRank(const ibv_gid_entry& entry);
  // The GID with the greater tuple is the better choice. The most important property comes first.
  auto rank() const { return std::tuple(is_routable, is_own, is_v2, is_v4); }
  std::string describe() const;

  bool is_routable = false;
  bool is_own = false;  // an interface of this network namespace has the address
  bool is_v2 = false;
  bool is_v4 = false;
};

}  // namespace cqpoll::detail
