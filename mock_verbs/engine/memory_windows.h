#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <map>
#include <mutex>

#include "mock_verbs/engine/node_core.h"

namespace cqpoll::mock {

// A process's memory windows. Each has a region record, which holds a key while the window is bound. The sender of a
// SEND_WITH_INV clears that key itself.
class MemoryWindows {
 public:
  explicit MemoryWindows(NodeCore& node) : node_(node) {}

  // With the control lock held. A window is named by its first key.
  std::uint32_t add(std::uint32_t pd, ibv_mw_type type);
  void remove(std::uint32_t name);
  // Revokes the key of a region, unless a window is bound to it: then it throws.
  void revoke_region(std::uint32_t key);

  // Any thread. Carries out a BIND_MW or a LOCAL_INV. On return no peer uses the key that it has ended.
  ibv_wc_status execute(const ibv_send_wr& request, std::uint32_t pd, std::uint32_t qpn);
  // Keeps every window as it is, for the agent, which copies for peers from outside any door.
  std::unique_lock<std::mutex> hold() { return std::unique_lock(mutex_); }

 private:
  struct Window {
    std::uint32_t pd = 0;
    ibv_mw_type type = IBV_MW_TYPE_1;
    std::uint32_t region_key = 0;
  };

  const char* bind(const ibv_send_wr& request, std::uint32_t pd, std::uint32_t qpn);
  const char* invalidate(std::uint32_t key, std::uint32_t pd);
  void unbind(std::uint32_t key);

  NodeCore& node_;
  std::mutex mutex_;
  std::map<std::uint32_t, Window> by_index_;
};

}  // namespace cqpoll::mock
