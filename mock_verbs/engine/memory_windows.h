#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <map>
#include <mutex>

#include "mock_verbs/engine/node_core.h"

namespace cqpoll::mock {

// The memory windows of a process. Each window has a region record, which holds a key while the window is bound. The
// sender of a SEND_WITH_INV clears that key directly, without a call here. The node owns this object.
class MemoryWindows {
 public:
  explicit MemoryWindows(NodeCore& node) : node_(node) {}

  // The caller of these three functions holds the control lock. add() returns the window's first key, which stays the
  // window's name.
  std::uint32_t add(std::uint32_t pd, ibv_mw_type type);
  void remove(std::uint32_t name);
  // Revokes the key of a region. Throws EBUSY instead if a window is bound to the region.
  void revoke_region(std::uint32_t key);

  // Executes a BIND_MW or a LOCAL_INV request. On return, no peer is still using a key that the request made invalid.
  // Any thread may call this.
  ibv_wc_status execute(const ibv_send_wr& request, std::uint32_t pd, std::uint32_t qpn);
  // No window changes while the returned lock is held. The agent needs this lock because it copies for peers without
  // being inside a responder gate, so wait_for_requesters() does not wait for the agent.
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
