#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "transport/backend_api/link.h"
#include "transport/backends/rdma/rdma_provider.h"

namespace cqpoll::detail {

class RdmaQueue;

// One port of an RDMA device, with the pool's regions as it knows them, and a queue for each poller. On the background
// poller, unless noted.
class Device : public std::enable_shared_from_this<Device> {
 public:
  // A user's memory, as this device knows it until this is destroyed.
  struct Memory {
    std::shared_ptr<Device> device;
    std::unique_ptr<nic::MemoryRegion> registration;  // null if the peers' operations are left to the poller
  };

  struct PoolKey {
    enum class State : std::uint32_t { unknown, pending, refused, known };

    State state = State::unknown;
    MemoryKey key = 0;
  };

  Device(Backend backend, TransportOptions options, PollerHandle background, OpenedPort opened);

  // Any thread.
  Backend backend() const noexcept { return backend_; }
  const std::string& name() const noexcept { return name_; }
  // Random, so that a peer can tell which of a memory's keys belongs to its link.
  std::uint64_t id() const noexcept { return id_; }
  const TransportOptions& options() const { return options_; }
  nic::Port& port() const { return *port_; }
  const PollerHandle& background() const { return background_; }
  std::string explain() const;
  // For good: if the device comes back, it is as another.
  bool is_dead() const noexcept { return is_dead_.load(); }
  Memory register_memory(std::span<std::byte> bytes, std::optional<Access> remote);
  // The first call for a region has the background poller register it: for local access only, so no peer has a key to
  // it.
  PoolKey pool_key(std::uint32_t region);

  // Throws Error, saying why, unless it can take a new link now.
  void check();
  // Makes the queue of the poller with that index, unless it has one. These three throw Error.
  void prepare(std::size_t index, const PollerHandle& poller);
  std::unique_ptr<Link> make_link(std::size_t index);
  // A block from the pool's reserve, registered here and now.
  BlockRef reserve_block(std::size_t bytes);
  // Breaks the ring of ownership with its queues. Links keep theirs.
  void retire() noexcept;
  // Errors and other news that belong to no completion. Returns false if the port's descriptor is of no more use.
  bool handle_events() noexcept;

 private:
  struct Region {
    PoolKey key;
    std::unique_ptr<nic::MemoryRegion> registration;
  };

  std::string describe() const;
  void register_region(std::uint32_t region, bool leave_headroom);
  Region& region_at(std::uint32_t index);

  const Backend backend_;
  const TransportOptions options_;
  const PollerHandle background_;
  const std::unique_ptr<nic::Port> port_;
  const std::string name_;
  const bool was_named_;
  const std::uint64_t id_;
  std::atomic<bool> is_dead_{false};
  bool is_out_of_locked_memory_ = false;

  mutable std::mutex mutex_;  // never held across a slow call
  std::string explanation_;
  std::vector<Region> regions_;
  std::vector<std::shared_ptr<RdmaQueue>> queues_;   // by poller
  std::vector<std::weak_ptr<RdmaQueue>> listeners_;  // those too that only links still keep
};

using Devices = std::vector<std::shared_ptr<Device>>;

}  // namespace cqpoll::detail
