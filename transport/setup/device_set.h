#pragma once

#include <chrono>
#include <mutex>
#include <span>

#include "runtime/fd_watcher.h"
#include "transport/backend_api/provider.h"

namespace cqpoll::detail {

// The devices of one transport, as they come and go. A provider is not asked for devices while a better provider has a
// usable one. After the constructor only the background poller may call this class, unless a call says otherwise.
class DeviceSet {
 public:
  struct NewLink {
    std::unique_ptr<Link> link;
    std::shared_ptr<Device> device;
  };

  // `providers` are all that there are, the best first. The other arguments must outlive this object. Throws Error if
  // no provider that the options allow has a usable device.
  DeviceSet(Providers providers, const TransportOptions& options, const PollerHandle& background, FdWatcher& watcher,
            const PollerHandle& first_poller);

  // Any thread may call this group.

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
    const Provider* provider;
    std::chrono::steady_clock::time_point at;
    std::size_t most_devices_seen = 0;
    std::vector<std::string> passed_over;
    std::size_t links_made = 0;
  };

  Scan& scan_of(const Provider& provider);
  void rescan(Scan& scan);
  void add(const std::shared_ptr<Device>& device);
  void drop(const std::shared_ptr<Device>& device);
  Devices devices_of(const Provider& provider) const;
  Devices checked_devices(const Provider& provider, std::vector<std::string>& reasons);
  Devices usable_devices(const Provider& provider, std::vector<std::string>& reasons);

  const Providers providers_;
  const TransportOptions& options_;
  const PollerHandle& background_;
  FdWatcher& watcher_;

  // The background poller holds the mutex to change the devices and the reasons, and other threads to read them.
  mutable std::mutex mutex_;
  Devices devices_;
  std::vector<Scan> scans_;
};

}  // namespace cqpoll::detail
