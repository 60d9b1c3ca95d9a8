#include "transport/device_set.h"

#include <sys/epoll.h>

#include <algorithm>

namespace cqpoll::detail {

DeviceSet::DeviceSet(const TransportOptions& options, PollerHandle background, Reactor& reactor,
                     const PollerHandle& first_poller)
    : options_(options), background_(std::move(background)), reactor_(reactor) {
  if (options.backend == Backend::tcp) return;
  scan();
  // One queue now, so that a shortage of locked memory shows here. The others are made when they are first needed.
  for (const auto& device : devices()) {
    try {
      device->prepare(0, first_poller);
      return;
    } catch (const Error& error) {
      passed_over_.push_back(std::string(device->name()) + ": " + error.what());
      drop(device);
    }
  }
  if (options.backend != Backend::automatic) throw none_usable(passed_over_);
}

DeviceSet::~DeviceSet() {
  for (const auto& device : devices_) device->retire();
}

Error DeviceSet::none_usable(const std::vector<std::string>& reasons) {
  std::string line;
  for (const std::string& reason : reasons) line += (line.empty() ? "" : "; ") + reason;
  return {Errc::no_device, "no usable RDMA device: " + line};
}

void DeviceSet::scan() {
  scanned_at_ = std::chrono::steady_clock::now();
  std::vector<std::string> passed_over;
  for (const auto& device : open_devices(options_, background_, devices_, passed_over)) {
    reactor_.watch(device->event_descriptor(), EPOLLIN, [device, reactor = &reactor_] {
      if (!device->handle_events()) reactor->unwatch(device->event_descriptor());
    });
    const std::lock_guard lock(mutex_);
    devices_.push_back(device);
  }
  most_seen_ = std::max(most_seen_, devices_.size());
  const std::lock_guard lock(mutex_);
  passed_over_ = std::move(passed_over);
}

void DeviceSet::drop(const std::shared_ptr<Device>& device) {
  device->handle_events();  // so that its links hear of its end
  reactor_.unwatch(device->event_descriptor());
  device->retire();
  const std::lock_guard lock(mutex_);
  std::erase(devices_, device);
}

// Each is asked afresh, as the event of a port that has come back may never arrive.
Devices DeviceSet::usable_devices(std::vector<std::string>& reasons) {
  reasons.clear();
  Devices usable;
  for (const auto& device : devices()) {
    try {
      device->check();
      usable.push_back(device);
    } catch (const Error& error) {
      reasons.push_back(std::string(device->name()) + ": " + error.what());
      if (device->is_dead()) drop(device);
    }
  }
  return usable;
}

DeviceSet::MadeLink DeviceSet::make_link(std::size_t index, const PollerHandle& poller, const LinkOffer* peer) {
  std::vector<std::string> reasons;
  Devices usable = usable_devices(reasons);
  const bool misses_one =
      devices_.size() < most_seen_ && std::chrono::steady_clock::now() - scanned_at_ > std::chrono::seconds(1);
  if (usable.empty() || misses_one) {
    scan();
    usable = usable_devices(reasons);
  }
  if (usable.empty()) {
    reasons.insert(reasons.end(), passed_over_.begin(), passed_over_.end());
    throw none_usable(reasons);
  }

  std::rotate(usable.begin(), usable.begin() + static_cast<std::ptrdiff_t>(turn_++ % usable.size()), usable.end());
  const auto affinity = [peer](const auto& device) { return peer != nullptr ? device->affinity(peer->address) : 0; };
  std::stable_sort(usable.begin(), usable.end(),
                   [&](const auto& one, const auto& other) { return affinity(one) > affinity(other); });
  Error failure;
  for (const auto& device : usable) {
    try {
      device->prepare(index, poller);
      return {device->make_link(index), device};
    } catch (const Error& error) {
      failure = Error(error.code(), std::string(device->name()) + ": " + error.what());
    }
  }
  throw Error(failure);
}

Devices DeviceSet::devices() const {
  const std::lock_guard lock(mutex_);
  return devices_;
}

std::string DeviceSet::explain() const {
  const std::lock_guard lock(mutex_);
  std::string lines;
  for (const auto& device : devices_) lines += "using " + device->explain() + "\n";
  for (const std::string& reason : passed_over_) lines += "passed over: " + reason + "\n";
  if (devices_.empty())
    lines += options_.backend == Backend::tcp ? "using TCP, as asked\n" : "using TCP, for want of a device\n";
  return lines;
}

}  // namespace cqpoll::detail
