#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cqpoll/transport.h"
#include "transport/backend_api/link.h"
#include "transport/backend_api/path.h"
#include "transport/memory/registered_memory.h"
#include "transport/wire/hello.h"

// The set-up path of a back end. A Provider opens Devices, and a Device makes Links. To add a back end, implement the
// two classes here and the two in link.h in a folder under backends/, and list the provider in backends/providers.cc.
namespace cqpoll::detail {

class Provider;

// One port of a NIC, or a back end's equivalent. Its calls may block, so no data poller makes them.
class Device {
 public:
  struct Identity {
    std::string name;
    unsigned port = 0;
    // Tells a peer which of an exposure's keys belongs to its link. It is random, or 0 if the device has no keys.
    std::uint64_t id = 0;
    // The options did not ask for the device. It is used only for a peer that it suits better than the others do.
    bool is_standby = false;
    std::optional<int> numa_node{};
  };

  Device(const Provider& provider, Identity identity) : provider_(provider), identity_(std::move(identity)) {}
  virtual ~Device() = default;

  // Any thread may call this first group.
  const Provider& provider() const noexcept { return provider_; }
  const std::string& name() const noexcept { return identity_.name; }
  unsigned port_number() const noexcept { return identity_.port; }
  std::uint64_t id() const noexcept { return identity_.id; }
  bool is_standby() const noexcept { return identity_.is_standby; }
  std::optional<int> numa_node() const noexcept { return identity_.numa_node; }
  // Says what the device is, and why it was chosen.
  virtual std::string explain() const = 0;
  // A dead device never recovers. If the hardware comes back, it is opened as a new Device.
  virtual bool is_dead() const noexcept { return false; }
  // Registers for local access if `remote` is empty. Returns nothing if the device needs no key for the memory, or
  // cannot give peers exactly that access; pollers then carry out the peers' operations. Throws Error.
  virtual std::optional<MemoryRegion> register_memory(const MemoryRange& /*range*/, std::optional<Access> /*remote*/) {
    return std::nullopt;
  }

  // Blocking threads make the calls of this group, several at once. On the in-band device they do not block, and only
  // the background poller makes them.

  // Throws Error, with the reason, unless the device can make a link now.
  virtual void check() {}
  // The paths that may lead to the destination, the best first. Throws Error in place of returning none: the code is
  // Errc::protocol_error if the offered link's address is malformed.
  virtual std::vector<Path> paths_to(const Destination& /*destination*/) const { return {Path()}; }
  // Makes the LinkPoller for the shard with that index, unless the shard has a usable one. Throws Error.
  virtual void prepare(std::size_t shard, const PollerHandle& poller) = 0;
  // The shard must have been prepared. The link and its LinkPoller may outlive the device. Throws Error.
  virtual std::unique_ptr<Link> make_link(std::size_t shard, const Path& path) = 0;
  // The same for a peer on a ForeignWire, and with no need for prepare(). The link sends only the bytes of its packets.
  virtual std::unique_ptr<Link> make_unframed_link(std::size_t /*shard*/, const PollerHandle& /*poller*/,
                                                   const Path& /*path*/) {
    throw Error(Errc::no_device, "it can carry only cqpoll's own wire");
  }
  // Returns nothing if the device is not in use, or has no counters.
  virtual std::optional<PortStats> read_counters() const { return std::nullopt; }

  // The remaining calls are for the background poller, and do not block.

  // Begins to deregister the regions that the pool has retired. Throws std::bad_alloc.
  virtual void drop_retired_regions() {}
  // Becomes readable when handle_events() has work. It is -1 if the device has no asynchronous events.
  virtual int event_descriptor() const noexcept { return -1; }
  // Passes the device's asynchronous events on to its links. Returns false if the descriptor is of no more use.
  virtual bool handle_events() noexcept { return false; }

 private:
  const Provider& provider_;
  const Identity identity_;
};

using Devices = std::vector<std::shared_ptr<Device>>;

// A back end. Providers are constants that live as long as the process, and any thread may call them.
class Provider {
 public:
  enum class Reach : std::uint8_t { any_host, this_host };

  struct Identity {
    Backend backend;
    std::string_view name;
    // Empty for the in-band back end. Its links run on the socket of the hellos, so a hello has no link to offer for
    // it.
    std::optional<BackendCode> code;
    Reach reach = Reach::any_host;
  };

  Backend backend() const { return identity_.backend; }
  std::string_view name() const { return identity_.name; }
  std::optional<BackendCode> code() const { return identity_.code; }
  bool is_in_band() const { return !identity_.code; }
  bool is_local() const { return identity_.reach == Reach::this_host; }
  bool is_rdma() const { return !is_in_band() && !is_local(); }

  // Opens the devices that the options allow, apart from `open_already`, and adds a line to `passed_over` for each
  // device that cannot be used. Throws Error if the options make no sense.
  virtual Devices open(const TransportOptions& options, const BlockingPool& blocking, const Devices& open_already,
                       std::vector<std::string>& passed_over) const = 0;
  // The names in TransportOptions::device that match none of this provider's devices.
  virtual std::vector<std::string> unknown_names(const TransportOptions& /*options*/) const { return {}; }
  // Says where a link is, for people. The address must have passed Device::paths_to() or Link::connect().
  virtual std::string describe(std::string_view /*link_address*/) const { return {}; }
  // The CPUs near the first device that open() would return, or nothing if it would return no such device.
  virtual std::optional<std::vector<int>> cpus_near_device(const TransportOptions& /*options*/) const {
    return std::nullopt;
  }

 protected:
  constexpr explicit Provider(Identity identity) : identity_(identity) {}
  ~Provider() = default;

 private:
  Identity identity_;
};

using Providers = std::vector<const Provider*>;

// Those of `all` that the options allow, the preferred first.
inline Providers allowed_providers(const Providers& all, const TransportOptions& options) {
  Providers allowed;
  if (options.backend == Backend::automatic && options.backends.empty()) {
    std::ranges::remove_copy_if(all, std::back_inserter(allowed), &Provider::is_local);
    return allowed;
  }
  for (const Backend backend :
       options.backend == Backend::automatic ? options.backends : std::vector{options.backend}) {
    const auto found = std::ranges::find(all, backend, &Provider::backend);
    if (found != all.end() && std::ranges::count(allowed, *found) == 0) allowed.push_back(*found);
  }
  return allowed;
}

}  // namespace cqpoll::detail
