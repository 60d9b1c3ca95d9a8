#pragma once

#include <atomic>
#include <chrono>
#include <deque>
#include <mutex>
#include <span>

#include "runtime/fd_watcher.h"
#include "transport/backend_api/provider.h"

namespace cqpoll::detail {

// The devices of one transport, as they come and go. A provider is not asked for devices while a better provider has a
// usable one. Any thread may call this class, but a call that says that it blocks is not for a poller.
class DeviceSet {
 public:
  struct NewLink {
    std::unique_ptr<Link> link;
    std::shared_ptr<Device> device;
  };

  // `providers` are all that there are, the best first. `watcher` is a source of the pool's background poller. Throws
  // Error if no provider that the options allow has a usable device.
  DeviceSet(Providers providers, TransportOptions options, BlockingPool blocking, std::weak_ptr<FdWatcher> watcher,
            const PollerHandle& first_poller);
  ~DeviceSet();

  // The codes of all providers, whether or not the options allow them.
  std::vector<BackendCode> known_codes() const;
  // The code must be a known one.
  const Provider& provider_of(BackendCode code) const;
  // The allowed providers whose links are offered in a hello, the best first.
  Providers offered_providers() const;
  // Null if the options do not allow the in-band provider.
  const Provider* in_band_provider() const;
  Devices devices() const;
  std::string explain() const;
  // Only the background poller may call this.
  void drop_retired_regions() const;

  // The remaining calls block. Only make_link() with the in-band provider does not; that is for the background poller.

  // Registers the bytes on every device. Throws Error.
  MemoryRegions register_memory(std::span<std::byte> bytes, std::optional<Access> remote) const;
  // Makes a link with the first of `providers` that can. Of a provider's devices it takes those that suit `peer` best,
  // in turn. Throws Error, with each device's reason, if no link can be made.
  NewLink make_link(const Providers& providers, std::size_t shard, const PollerHandle& poller, const LinkOffer* peer);
  // The best offered provider, other than `excluded`, that has a usable device now; or null.
  const Provider* usable_alternative(const Provider& excluded);

 private:
  // What is known about one provider that the options allow.
  struct Scan {
    explicit Scan(const Provider* scanned) : provider(scanned) {}

    const Provider* const provider;
    std::mutex mutex;  // held while the provider's devices are opened and checked
    std::chrono::steady_clock::time_point at;
    std::size_t most_devices_seen = 0;
    std::vector<std::string> passed_over;
    std::atomic<std::size_t> links_made{0};
  };

  Scan& scan_of(const Provider& provider);
  void rescan(Scan& scan);
  void add(const std::shared_ptr<Device>& device);
  void drop(const std::shared_ptr<Device>& device);
  Devices devices_of(const Provider& provider) const;
  Devices checked_devices(const Provider& provider, std::vector<std::string>& reasons);
  Devices usable_devices(const Provider& provider, std::vector<std::string>& reasons);

  const Providers providers_;
  const TransportOptions options_;
  const BlockingPool blocking_;
  const std::weak_ptr<FdWatcher> watcher_;

  mutable std::mutex mutex_;  // guards the devices and the reasons, and is never held during a call to a device
  Devices devices_;
  std::deque<Scan> scans_;
};

}  // namespace cqpoll::detail
