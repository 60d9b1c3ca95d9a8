#pragma once

#include <atomic>
#include <chrono>
#include <deque>
#include <mutex>
#include <span>

#include "runtime/fd_watcher.h"
#include "transport/backend_api/provider.h"
#include "transport/setup/nic_table.h"
#include "transport/setup/path_history.h"

namespace cqpoll::detail {

Error no_usable_device(const std::vector<std::string>& reasons);

// The names in TransportOptions::device that match no device of any provider that the options allow. It blocks.
std::vector<std::string> unknown_device_names(const Providers& all, const TransportOptions& options);

// The devices of one transport, as they come and go. A provider is not asked for devices while a better provider has a
// usable one. Any thread may call this class, but a call that says that it blocks is not for a poller.
class DeviceSet : public std::enable_shared_from_this<DeviceSet> {
 public:
  struct NewLink {
    std::unique_ptr<Link> link;
    Candidate candidate;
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
  // The preferred first.
  const Providers& allowed_providers() const { return allowed_; }
  // Null if the options do not allow the in-band provider.
  const Provider* in_band_provider() const;
  // The device that was ready first, which is the first choice of the first provider that had one.
  std::string_view first_backend() const { return first_backend_; }
  const std::string& first_device() const { return first_device_; }
  // Whether each peer's connections are spread over the devices.
  bool spreads() const { return !options_.device.empty(); }
  const BlockingPool& blocking() const { return blocking_; }
  PathHistory& history() { return history_; }
  const NicTable& nics() const { return nics_; }
  std::string explain() const;
  // Only the background poller may call this.
  void drop_retired_regions() const;

  // The remaining calls block. Only those for the in-band provider do not; they are for the background poller.

  // Registers the range on every device. Throws Error.
  MemoryRegions register_memory(const MemoryRange& range, std::optional<Access> remote) const;
  std::vector<PortStats> read_counters() const;
  // Every path of the provider's usable devices that may lead to the destination, in the order of the devices. Adds to
  // `reasons` for each device that has none. Throws Error if the destination's link address is malformed.
  Candidates candidates(const Provider& provider, const Destination& destination, std::vector<std::string>& reasons);
  // Both throw Error, which names the device.
  static NewLink make_link(const Candidate& candidate, std::size_t shard, const PollerHandle& poller);
  static NewLink make_unframed_link(const Candidate& candidate, std::size_t shard, const PollerHandle& poller);
  // Whether the options allow the provider, and it has a usable device now.
  bool can_use(const Provider& provider);

 private:
  // What is known about one provider that the options allow.
  struct Scan {
    explicit Scan(const Provider* scanned) : provider(scanned) {}

    const Provider* const provider;
    std::mutex checking;  // held while the provider's devices are checked
    std::mutex opening;   // held while they are opened; it may be taken while `checking` is held
    std::atomic<std::chrono::steady_clock::time_point> at{};
    std::vector<std::string> passed_over;
  };

  Scan& scan_of(const Provider& provider);
  bool open_first_device(Scan& scan, const PollerHandle& first_poller);
  void rescan(Scan& scan);
  void rescan_later_if_due(Scan& scan);
  void add(const std::shared_ptr<Device>& device);
  void drop(const std::shared_ptr<Device>& device);
  Devices devices() const;
  Devices devices_of(const Provider& provider) const;
  Devices checked_devices(const Provider& provider, std::vector<std::string>& reasons);
  Devices usable_devices(const Provider& provider, std::vector<std::string>& reasons);

  const Providers providers_;
  const TransportOptions options_;
  const Providers allowed_;
  const BlockingPool blocking_;
  const std::weak_ptr<FdWatcher> watcher_;
  std::string_view first_backend_;
  std::string first_device_;
  PathHistory history_{spreads()};
  NicTable nics_;

  mutable std::mutex mutex_;  // guards the devices and the reasons, and is never held during a call to a device
  Devices devices_;
  std::deque<Scan> scans_;
};

}  // namespace cqpoll::detail
