#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "transport/backends/rdma/nic.h"
#include "transport/memory/block.h"

namespace cqpoll::detail {

// An open port, with the regions of the pool that are registered on it. Everything that was made from the port shares
// the ownership of this object, so the port is closed last.
class ProtectionDomain : public std::enable_shared_from_this<ProtectionDomain> {
 public:
  struct PoolKey {
    enum class State : std::uint32_t { unknown, pending, refused, known };

    State state = State::unknown;
    MemoryKey key = 0;
  };

  ProtectionDomain(std::unique_ptr<nic::Port> port, std::string device_name, std::uint64_t device_id,
                   TransportOptions options, PollerHandle background);

  // Any thread.
  nic::Port& port() const { return *port_; }
  std::uint64_t device_id() const { return device_id_; }
  const TransportOptions& options() const { return options_; }
  const PollerHandle& background() const { return background_; }
  // The first call for a region asks the background poller to register the region. The registration is for local access
  // only, so no peer has a key to the pool.
  PoolKey pool_key(std::uint32_t region);

  // Takes a block from the pool's reserve, and registers its region before returning. A data poller must not call this.
  // Throws Error.
  BlockRef reserve_block(std::size_t bytes);

 private:
  struct PoolRegion {
    PoolKey key;
    std::unique_ptr<nic::MemoryRegion> registration;
  };

  void register_in_background(std::uint32_t region);
  void register_region(std::uint32_t region, bool leave_headroom);
  PoolRegion& region_at(std::uint32_t index);

  const std::unique_ptr<nic::Port> port_;
  const std::string device_name_;
  const std::uint64_t device_id_;
  const TransportOptions options_;
  const PollerHandle background_;
  bool has_warned_ = false;  // used only by the background poller

  std::mutex mutex_;  // guards `regions_`, and is never held during a call to the device
  std::vector<PoolRegion> regions_;
};

}  // namespace cqpoll::detail
