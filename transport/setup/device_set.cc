#include "transport/setup/device_set.h"

#include <sys/epoll.h>

#include <algorithm>

#include "runtime/log.h"

namespace cqpoll::detail {
namespace {

Error none_usable(const std::vector<std::string>& reasons) {
  return {Errc::no_device, "no usable RDMA device: " + joined(reasons, "; ")};
}

}  // namespace

DeviceSet::DeviceSet(const TransportOptions& options, PollerHandle background, Reactor& reactor,
                     const PollerHandle& first_poller)
    : options_(options), background_(std::move(background)), reactor_(reactor) {
  for (const Backend kind : kinds_allowed(options)) {
    scan(kind);
    // One queue now, so that a shortage of locked memory shows here. The others are made when they are first needed.
    for (const auto& device : devices()) {
      try {
        device->prepare(0, first_poller);
        return;
      } catch (const Error& error) {
        scans_[kind].passed_over.push_back(device->name() + ": " + error.what());
        drop(device);
      }
    }
    if (options.backend == kind) throw none_usable(scans_[kind].passed_over);
  }
}

DeviceSet::~DeviceSet() {
  for (const auto& device : devices_) device->retire();
}

void DeviceSet::scan(Backend kind) {
  std::vector<std::string> passed_over;
  for (OpenedPort& opened : open_ports(kind, options_, passed_over)) {
    const auto is_the_same = [&](const auto& known) {
      return known->name() == opened.device && known->port().number() == opened.port->number();
    };
    if (std::ranges::any_of(devices_of(kind), is_the_same)) continue;
    const auto device = std::make_shared<Device>(kind, options_, background_, std::move(opened));
    reactor_.watch(device->port().event_descriptor(), EPOLLIN, [device, reactor = &reactor_] {
      if (!device->handle_events()) reactor->unwatch(device->port().event_descriptor());
    });
    const std::lock_guard lock(mutex_);
    devices_.push_back(device);
  }
  const std::size_t most_seen = std::max(scans_[kind].most_seen, devices_of(kind).size());
  const std::lock_guard lock(mutex_);
  scans_[kind] = {std::chrono::steady_clock::now(), most_seen, std::move(passed_over)};
}

void DeviceSet::drop(const std::shared_ptr<Device>& device) {
  device->handle_events();  // so that its links hear of its end
  reactor_.unwatch(device->port().event_descriptor());
  device->retire();
  const std::lock_guard lock(mutex_);
  std::erase(devices_, device);
}

Devices DeviceSet::devices_of(Backend kind) const {
  Devices all = devices();
  std::erase_if(all, [kind](const auto& device) { return device->backend() != kind; });
  return all;
}

// Each is asked afresh, as the event of a port that has come back may never arrive.
Devices DeviceSet::checked_devices(Backend kind, std::vector<std::string>& reasons) {
  Devices usable;
  for (const auto& device : devices_of(kind)) {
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

Devices DeviceSet::usable_devices(Backend kind, std::vector<std::string>& reasons) {
  std::vector<std::string> before_the_scan;
  Devices usable = checked_devices(kind, before_the_scan);
  const Scan& last = scans_[kind];
  const bool misses_one =
      devices_of(kind).size() < last.most_seen && std::chrono::steady_clock::now() - last.at > std::chrono::seconds(1);
  if (!usable.empty() && !misses_one) return usable;
  scan(kind);
  usable = checked_devices(kind, reasons);
  reasons.insert(reasons.end(), last.passed_over.begin(), last.passed_over.end());
  return usable;
}

std::optional<Backend> DeviceSet::usable_kind(Backend other_than) {
  std::vector<std::string> reasons;
  for (const Backend kind : kinds_allowed(options_)) {
    if (kind != other_than && !usable_devices(kind, reasons).empty()) return kind;
  }
  return std::nullopt;
}

DeviceSet::MadeLink DeviceSet::make_link(const std::vector<Backend>& kinds, std::size_t index,
                                         const PollerHandle& poller, const LinkOffer* peer) {
  const auto affinity = [peer](const auto& device) {
    return peer != nullptr ? device->port().affinity(peer->address) : 0;
  };
  std::vector<std::string> reasons;
  Error failure;
  for (const Backend kind : kinds) {
    Devices usable = usable_devices(kind, reasons);
    if (usable.empty()) continue;
    std::rotate(usable.begin(), usable.begin() + static_cast<std::ptrdiff_t>(turn_++ % usable.size()), usable.end());
    std::stable_sort(usable.begin(), usable.end(),
                     [&](const auto& one, const auto& other) { return affinity(one) > affinity(other); });
    for (const auto& device : usable) {
      try {
        device->prepare(index, poller);
        return {device->make_link(index), device};
      } catch (const Error& error) {
        if (!failure) failure = Error(error.code(), device->name() + ": " + error.what());
      }
    }
  }
  throw failure ? failure : none_usable(reasons);
}

Devices DeviceSet::devices() const {
  const std::lock_guard lock(mutex_);
  return devices_;
}

std::string DeviceSet::explain() const {
  const std::lock_guard lock(mutex_);
  std::string lines;
  for (const auto& device : devices_) lines += "using " + device->explain() + "\n";
  for (const auto& [kind, scan] : scans_) {
    for (const std::string& reason : scan.passed_over) lines += "passed over: " + reason + "\n";
  }
  if (devices_.empty())
    lines += options_.backend == Backend::tcp ? "using TCP, as asked\n" : "using TCP, for want of a device\n";
  return lines;
}

}  // namespace cqpoll::detail
