#include "transport/setup/device_set.h"

#include <sys/epoll.h>

#include <algorithm>

#include "runtime/log.h"

namespace cqpoll::detail {
namespace {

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

// A transport that cannot start says as much in its error.
void warn_of_unknown_names(const Providers& providers, const TransportOptions& options) {
  for (const std::string& name : unknown_device_names(providers, options)) {
    log_warning("there is no RDMA device " + in_quotes(name) + "; check --urma_device, and see `cqpoll doctor`");
  }
}

}  // namespace

Error no_usable_device(const std::vector<std::string>& reasons) {
  return {Errc::no_device, "no usable RDMA device: " + joined(reasons, "; ")};
}

// A later provider is asked only if a name is still in doubt, so that its library is not loaded for nothing.
std::vector<std::string> unknown_device_names(const Providers& all, const TransportOptions& options) {
  std::optional<std::vector<std::string>> unknown;
  for (const Provider* provider : allowed_providers(all, options)) {
    if (!provider->is_rdma() || (unknown && unknown->empty())) continue;
    const std::vector<std::string> here = provider->unknown_names(options);
    if (!unknown) unknown = here;
    std::erase_if(*unknown, [&](const std::string& name) { return std::ranges::count(here, name) == 0; });
  }
  return unknown.value_or(std::vector<std::string>());
}

DeviceSet::DeviceSet(Providers providers, TransportOptions options, BlockingPool blocking,
                     std::weak_ptr<FdWatcher> watcher, const PollerHandle& first_poller)
    : providers_(std::move(providers)),
      options_(std::move(options)),
      allowed_(detail::allowed_providers(providers_, options_)),
      blocking_(std::move(blocking)),
      watcher_(std::move(watcher)) {
  for (const Provider* provider : allowed_) scans_.emplace_back(provider);
  std::vector<std::string> reasons;
  for (Scan& scan : scans_) {
    // After a local provider, the one for other hosts is opened too, so that memory gets registered on its devices.
    if (open_first_device(scan, first_poller) && !scan.provider->is_local()) break;
    reasons.insert(reasons.end(), scan.passed_over.begin(), scan.passed_over.end());
  }
  if (first_backend_.empty()) throw no_usable_device(reasons);
  warn_of_unknown_names(providers_, options_);
}

// The first shard is prepared now, so that a shortage of locked memory shows here. Others wait for their first link.
bool DeviceSet::open_first_device(Scan& scan, const PollerHandle& first_poller) {
  rescan(scan);
  Devices opened = devices_of(*scan.provider);
  std::ranges::stable_sort(opened, {}, &Device::is_standby);
  for (const auto& device : opened) {
    try {
      device->prepare(0, first_poller);
    } catch (const Error& error) {
      if (!scan.provider->is_rdma()) throw;  // it has failed, and not for want of an RDMA device
      scan.passed_over.push_back(device->name() + ": " + error.what());
      drop(device);
      continue;
    }
    if (first_backend_.empty()) {
      first_backend_ = scan.provider->name();
      first_device_ = device->name();
    }
    return true;
  }
  return false;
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

const Provider* DeviceSet::in_band_provider() const {
  const auto found = std::ranges::find_if(scans_, [](const Scan& scan) { return scan.provider->is_in_band(); });
  return found != scans_.end() ? found->provider : nullptr;
}

DeviceSet::Scan& DeviceSet::scan_of(const Provider& provider) {
  return *std::ranges::find(scans_, &provider, &Scan::provider);
}

void DeviceSet::rescan(Scan& scan) {
  const std::lock_guard opening(scan.opening);
  std::vector<std::string> passed_over;
  for (const auto& opened : scan.provider->open(options_, blocking_, devices_of(*scan.provider), passed_over))
    add(opened);
  scan.at.store(std::chrono::steady_clock::now());
  const std::lock_guard lock(mutex_);
  scan.passed_over = std::move(passed_over);
}

void DeviceSet::add(const std::shared_ptr<Device>& device) {
  if (device->provider().is_rdma()) nics_.add(*device, spreads() && !device->is_standby());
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

// This finds the devices that have appeared or come up. It opens each device whose port is down, so no handshake waits
// for it.
void DeviceSet::rescan_later_if_due(Scan& scan) {
  const auto now = std::chrono::steady_clock::now();
  if (!scan.provider->is_rdma() || now - scan.at.load() < std::chrono::seconds(1)) return;
  scan.at.store(now);
  blocking_.post([weak = weak_from_this(), &scan] {
    try {
      if (const std::shared_ptr<DeviceSet> self = weak.lock()) self->rescan(scan);
    } catch (const Error& error) {
      log_warning(std::string("cannot look for new devices: ") + error.what());
    }
  });
}

Devices DeviceSet::usable_devices(const Provider& provider, std::vector<std::string>& reasons) {
  Scan& scan = scan_of(provider);
  const std::lock_guard checking(scan.checking);
  std::vector<std::string> reasons_now;
  Devices usable = checked_devices(provider, reasons_now);
  if (usable.empty()) {
    rescan(scan);
    reasons_now.clear();
    usable = checked_devices(provider, reasons_now);
  }
  rescan_later_if_due(scan);
  reasons.insert(reasons.end(), reasons_now.begin(), reasons_now.end());
  const std::lock_guard lock(mutex_);
  reasons.insert(reasons.end(), scan.passed_over.begin(), scan.passed_over.end());
  return usable;
}

bool DeviceSet::can_use(const Provider& provider) {
  std::vector<std::string> reasons;
  return std::ranges::count(allowed_, &provider) != 0 && !usable_devices(provider, reasons).empty();
}

Candidates DeviceSet::candidates(const Provider& provider, const Destination& destination,
                                 std::vector<std::string>& reasons) {
  reserve_standard_descriptors();
  Candidates found;
  for (const auto& device : usable_devices(provider, reasons)) {
    try {
      for (const Path& path : device->paths_to(destination)) found.push_back({device, path});
    } catch (const Error& error) {
      if (error.code() == Errc::protocol_error) throw;
      reasons.push_back(device->name() + ": " + error.what());
    }
  }
  return found;
}

DeviceSet::NewLink DeviceSet::make_link(const Candidate& candidate, std::size_t shard, const PollerHandle& poller) try {
  candidate.device->prepare(shard, poller);
  return {candidate.device->make_link(shard, candidate.path), candidate};
} catch (const Error& error) {
  throw Error(error.code(), candidate.device->name() + ": " + error.what());
}

DeviceSet::NewLink DeviceSet::make_unframed_link(const Candidate& candidate, std::size_t shard,
                                                 const PollerHandle& poller) try {
  return {candidate.device->make_unframed_link(shard, poller, candidate.path), candidate};
} catch (const Error& error) {
  throw Error(error.code(), candidate.device->name() + ": " + error.what());
}

std::vector<PortStats> DeviceSet::read_counters() const {
  std::vector<PortStats> ports;
  for (const auto& device : devices()) {
    const auto is_the_same = [&](const PortStats& each) {
      return each.device == device->name() && each.port == device->port_number();
    };
    if (std::ranges::any_of(ports, is_the_same)) continue;  // it is open for several addresses
    if (std::optional<PortStats> stats = device->read_counters()) ports.push_back(std::move(*stats));
  }
  return ports;
}

// A device that has died meanwhile is skipped, because no link will use the memory through it.
MemoryRegions DeviceSet::register_memory(const MemoryRange& range, std::optional<Access> remote) const {
  MemoryRegions regions;
  if (range.bytes.empty()) return regions;
  for (const auto& device : devices()) {
    try {
      if (std::optional<MemoryRegion> region = device->register_memory(range, remote)) regions.push_back(*region);
    } catch (const Error& error) {
      if (!device->is_dead()) throw Error(error.code(), device->name() + ": " + error.what());
    }
  }
  if (range.is_on_gpu && regions.empty()) {
    throw Error(Errc::needs_device, "GPU memory needs a verbs device that takes it, and this transport, on " +
                                        std::string(first_backend_) + ", has none; see `cqpoll doctor`");
  }
  return regions;
}

// Unless it is preferred, the in-band device is named only if there is no RDMA device, and after the reasons for that.
std::string DeviceSet::explain() const {
  const std::lock_guard lock(mutex_);
  std::string lines;
  std::string last_resort;
  const auto is_rdma = [](const auto& device) { return device->provider().is_rdma(); };
  for (const auto& device : devices_) {
    std::string& text = device->provider().is_in_band() ? last_resort : lines;
    if (!device->is_standby()) text += "using " + device->explain() + "\n";
  }
  for (const auto& device : devices_) {
    if (device->is_standby()) lines += "for peers that it suits better: " + device->explain() + "\n";
  }
  if (allowed_.front()->is_in_band()) lines.insert(0, last_resort);
  if (std::ranges::any_of(devices_, is_rdma) || allowed_.front()->is_in_band()) last_resort.clear();
  for (const Scan& scan : scans_) {
    for (const std::string& reason : scan.passed_over) lines += "passed over: " + reason + "\n";
  }
  return lines + last_resort;
}

}  // namespace cqpoll::detail
