#include "transport/setup/device_set.h"

#include <sys/epoll.h>

#include <algorithm>

#include "runtime/log.h"

namespace cqpoll::detail {
namespace {

Error none_usable(const std::vector<std::string>& reasons) {
  return {Errc::no_device, "no usable RDMA device: " + joined(reasons, "; ")};
}

// Without the watch, a failure of the device shows only in its completions and in timeouts.
void watch_events(FdWatcher* watcher, const std::shared_ptr<Device>& device) try {
  if (watcher == nullptr || !device) return;
  const int descriptor = device->event_descriptor();
  watcher->watch(descriptor, EPOLLIN, [weak = std::weak_ptr(device), watcher, descriptor] {
    const std::shared_ptr<Device> watched = weak.lock();
    if (!watched || !watched->handle_events()) watcher->unwatch(descriptor);
  });
} catch (const Error& error) {
  log_warning(device->name() + ": its events will not be read: " + error.what());
}

}  // namespace

DeviceSet::DeviceSet(Providers providers, TransportOptions options, BlockingPool blocking,
                     std::weak_ptr<FdWatcher> watcher, const PollerHandle& first_poller)
    : providers_(std::move(providers)),
      options_(std::move(options)),
      blocking_(std::move(blocking)),
      watcher_(std::move(watcher)) {
  for (const Provider* provider : providers_) {
    if (provider->is_allowed_by(options_)) scans_.emplace_back(provider);
  }
  std::vector<std::string> reasons;
  for (Scan& scan : scans_) {
    rescan(scan);
    // The first shard is prepared now, so that a shortage of locked memory shows here. Others wait for their first
    // link.
    for (const auto& device : devices()) {
      try {
        device->prepare(0, first_poller);
        return;
      } catch (const Error& error) {
        if (scan.provider->is_in_band()) throw;  // the last resort has failed, and not for want of an RDMA device
        scan.passed_over.push_back(device->name() + ": " + error.what());
        drop(device);
      }
    }
    reasons.insert(reasons.end(), scan.passed_over.begin(), scan.passed_over.end());
  }
  throw none_usable(reasons);
}

// Closing a device is slow.
DeviceSet::~DeviceSet() {
  if (!PollerHandle::is_any_current()) return;
  for (std::shared_ptr<Device>& device : devices_) blocking_.destroy(std::move(device));
}

std::vector<BackendCode> DeviceSet::known_codes() const {
  std::vector<BackendCode> codes;
  for (const Provider* provider : providers_) {
    if (provider->code()) codes.push_back(*provider->code());
  }
  return codes;
}

const Provider& DeviceSet::provider_of(BackendCode code) const {
  return **std::ranges::find(providers_, code, &Provider::code);
}

Providers DeviceSet::offered_providers() const {
  Providers offered;
  for (const Scan& scan : scans_) {
    if (!scan.provider->is_in_band()) offered.push_back(scan.provider);
  }
  return offered;
}

const Provider* DeviceSet::in_band_provider() const {
  const auto found = std::ranges::find_if(scans_, [](const Scan& scan) { return scan.provider->is_in_band(); });
  return found != scans_.end() ? found->provider : nullptr;
}

DeviceSet::Scan& DeviceSet::scan_of(const Provider& provider) {
  return *std::ranges::find(scans_, &provider, &Scan::provider);
}

void DeviceSet::rescan(Scan& scan) {
  std::vector<std::string> passed_over;
  for (const auto& opened : scan.provider->open(options_, blocking_, passed_over)) {
    const auto is_the_same = [&](const auto& known) {
      return known->name() == opened->name() && known->port_number() == opened->port_number();
    };
    if (std::ranges::none_of(devices_of(*scan.provider), is_the_same)) add(opened);
  }
  scan.at = std::chrono::steady_clock::now();
  scan.most_devices_seen = std::max(scan.most_devices_seen, devices_of(*scan.provider).size());
  const std::lock_guard lock(mutex_);
  scan.passed_over = std::move(passed_over);
}

void DeviceSet::add(const std::shared_ptr<Device>& device) {
  if (device->event_descriptor() >= 0) {
    blocking_.background().post(
        [watcher = watcher_, weak = std::weak_ptr(device)] { watch_events(watcher.lock().get(), weak.lock()); });
  }
  const std::lock_guard lock(mutex_);
  devices_.push_back(device);
}

// The last events are handled, so that the device's links learn that it is dead.
void DeviceSet::drop(const std::shared_ptr<Device>& device) {
  blocking_.background().post([weak = watcher_, blocking = blocking_, dropped = device]() mutable {
    dropped->handle_events();
    if (const auto watcher = weak.lock()) watcher->unwatch(dropped->event_descriptor());
    blocking.destroy(std::move(dropped));
  });
  const std::lock_guard lock(mutex_);
  std::erase(devices_, device);
}

void DeviceSet::drop_retired_regions() const {
  for (const auto& device : devices()) device->drop_retired_regions();
}

Devices DeviceSet::devices() const {
  const std::lock_guard lock(mutex_);
  return devices_;
}

Devices DeviceSet::devices_of(const Provider& provider) const {
  Devices all = devices();
  std::erase_if(all, [&](const auto& device) { return &device->provider() != &provider; });
  return all;
}

// Each device is asked afresh, because the event that says a port is up again may never arrive.
Devices DeviceSet::checked_devices(const Provider& provider, std::vector<std::string>& reasons) {
  Devices usable;
  for (const auto& device : devices_of(provider)) {
    try {
      device->check();
      usable.push_back(device);
    } catch (const Error& error) {
      reasons.push_back(device->name() + ": " + error.what());
      if (device->is_dead()) drop(device);
    }
  }
  return usable;
}

// The provider is scanned again if it has no usable device, and at most once a second if a device has gone missing.
Devices DeviceSet::usable_devices(const Provider& provider, std::vector<std::string>& reasons) {
  Scan& scan = scan_of(provider);
  const std::lock_guard scanning(scan.mutex);
  std::vector<std::string> reasons_before_the_scan;
  Devices usable = checked_devices(provider, reasons_before_the_scan);
  const bool misses_a_device = devices_of(provider).size() < scan.most_devices_seen;
  const bool is_scan_due = misses_a_device && std::chrono::steady_clock::now() - scan.at > std::chrono::seconds(1);
  if (!usable.empty() && !is_scan_due) return usable;

  rescan(scan);
  usable = checked_devices(provider, reasons);
  reasons.insert(reasons.end(), scan.passed_over.begin(), scan.passed_over.end());
  return usable;
}

const Provider* DeviceSet::usable_alternative(const Provider& excluded) {
  std::vector<std::string> reasons;
  for (const Provider* provider : offered_providers()) {
    if (provider != &excluded && !usable_devices(*provider, reasons).empty()) return provider;
  }
  return nullptr;
}

DeviceSet::NewLink DeviceSet::make_link(const Providers& providers, std::size_t shard, const PollerHandle& poller,
                                        const LinkOffer* peer) {
  const auto affinity = [peer](const auto& device) { return peer != nullptr ? device->affinity(peer->address) : 0; };
  std::vector<std::string> reasons;
  Error failure;
  reserve_standard_descriptors();
  for (const Provider* provider : providers) {
    Devices usable = usable_devices(*provider, reasons);
    if (usable.empty()) continue;
    const std::size_t first = scan_of(*provider).links_made++ % usable.size();
    std::rotate(usable.begin(), usable.begin() + static_cast<std::ptrdiff_t>(first), usable.end());
    std::ranges::stable_sort(usable, std::greater(), affinity);
    for (const auto& device : usable) {
      try {
        device->prepare(shard, poller);
        return {device->make_link(shard), device};
      } catch (const Error& error) {
        if (!failure) failure = Error(error.code(), device->name() + ": " + error.what());
      }
    }
  }
  throw failure ? failure : none_usable(reasons);
}

// A device that has died meanwhile is skipped, because no link will use the memory through it.
MemoryRegions DeviceSet::register_memory(std::span<std::byte> bytes, std::optional<Access> remote) const {
  MemoryRegions regions;
  if (bytes.empty()) return regions;
  for (const auto& device : devices()) {
    try {
      if (std::optional<MemoryRegion> region = device->register_memory(bytes, remote)) regions.push_back(*region);
    } catch (const Error& error) {
      if (!device->is_dead()) throw Error(error.code(), device->name() + ": " + error.what());
    }
  }
  return regions;
}

// The in-band device is the last resort, so it is named only if there is no other device, and after the reasons for
// that.
std::string DeviceSet::explain() const {
  const std::lock_guard lock(mutex_);
  std::string lines;
  std::string last_resort;
  for (const auto& device : devices_) {
    std::string& text = device->provider().is_in_band() ? last_resort : lines;
    text += "using " + device->explain() + "\n";
  }
  if (!lines.empty()) last_resort.clear();
  for (const Scan& scan : scans_) {
    for (const std::string& reason : scan.passed_over) lines += "passed over: " + reason + "\n";
  }
  return lines + last_resort;
}

}  // namespace cqpoll::detail
