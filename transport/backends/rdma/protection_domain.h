#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "transport/backends/rdma/nic.h"
#include "transport/memory/pool.h"

namespace cqpoll::detail {

// An open port, with the regions of the pool that are registered on it. Everything that was made from the port shares
// the ownership of this object, so the port is closed last.
class ProtectionDomain : public std::enable_shared_from_this<ProtectionDomain> {
 public:
  struct PoolKey {
    enum class State : std::uint32_t { pending, refused, known };

    std::uint32_t generation = 0;  // of the region that the state is about; no region has generation 0
    State state = State::pending;
    MemoryKey key = 0;
  };

  ProtectionDomain(std::unique_ptr<nic::Port> port, std::string device_name, std::uint64_t device_id,
                   TransportOptions options, BlockingPool blocking);

  // Any thread.
  nic::Port& port() const { return *port_; }
  const std::string& device_name() const { return device_name_; }
  std::uint64_t device_id() const { return device_id_; }
  const TransportOptions& options() const { return options_; }
  const BlockingPool& blocking() const { return blocking_; }
  bool is_port_down() const { return is_port_down_.load(); }
  void set_port_down(bool is_down) { is_port_down_.store(is_down); }
  // The first call for a region has the blocking pool register the region. The registration is for local access only,
  // so no peer has a key to the pool. Throws std::bad_alloc.
  PoolKey pool_key(RegionId region);
  // Has the blocking pool deregister the regions that the pool has retired. Throws std::bad_alloc.
  void drop_retired_regions();

  // Takes a block from the pool's reserve, and registers its region before returning. A data poller must not call this.
  // Throws Error.
  BlockRef reserve_block(std::size_t bytes);

 private:
  struct Registration {
    std::shared_ptr<Region> region;  // declared first, so that it is unmapped after the deregistration
    std::unique_ptr<nic::MemoryRegion> handle;
  };
  struct PoolRegion {
    PoolKey key;
    std::shared_ptr<Registration> registration;
  };

  void register_in_background(RegionId id);
  void register_region(RegionId id, bool leave_headroom);
  PoolRegion& region_at(RegionId id);

  const std::unique_ptr<nic::Port> port_;
  const std::string device_name_;
  const std::uint64_t device_id_;
  const TransportOptions options_;
  const BlockingPool blocking_;
  std::atomic<bool> has_warned_{false};
  std::atomic<bool> is_port_down_{false};

  // Held during a registration, so that two registrations do not both count on the same locked memory.
  std::mutex registration_mutex_;
  std::mutex mutex_;                 // guards the remaining members, and is never held during a call to the device
  std::vector<PoolRegion> regions_;  // by index
  std::vector<std::shared_ptr<Registration>> retired_;
};

}  // namespace cqpoll::detail
