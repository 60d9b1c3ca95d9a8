#pragma once

#include <chrono>
#include <map>
#include <mutex>

#include "runtime/fd_watcher.h"
#include "transport/backends/rdma/rdma_device.h"
#include "transport/wire/hello.h"

namespace cqpoll::detail {

// The RDMA devices of one transport, as they come and go. A kind is not looked for while a better one serves. On the
// background poller once that runs `reactor`, unless noted.
class DeviceSet {
 public:
  struct MadeLink {
    std::shared_ptr<Link> link;
    std::shared_ptr<Device> device;
  };

  // Throws Error if the options require a device, and none will do.
  DeviceSet(const TransportOptions& options, PollerHandle background, Reactor& reactor,
            const PollerHandle& first_poller);
  ~DeviceSet();

  // On the next device in turn, of the first of those kinds that works, among those that suit the peer best. Throws
  // Error, with the reason for each, if none can.
  MadeLink make_link(const std::vector<Backend>& kinds, std::size_t index, const PollerHandle& poller,
                     const LinkOffer* peer);
  // The best kind but `other_than` that has a usable device now.
  std::optional<Backend> usable_kind(Backend other_than);

  // Any thread.
  Devices devices() const;
  std::string explain() const;

 private:
  struct Scan {
    std::chrono::steady_clock::time_point at;
    std::size_t most_seen = 0;
    std::vector<std::string> passed_over;
  };

  void scan(Backend kind);
  void drop(const std::shared_ptr<Device>& device);
  Devices devices_of(Backend kind) const;
  Devices checked_devices(Backend kind, std::vector<std::string>& reasons);
  Devices usable_devices(Backend kind, std::vector<std::string>& reasons);

  const TransportOptions& options_;
  const PollerHandle background_;
  Reactor& reactor_;
  std::size_t turn_ = 0;

  mutable std::mutex mutex_;  // for changes, and for other threads' reading
  Devices devices_;
  std::map<Backend, Scan> scans_{{Backend::verbs, {}}, {Backend::urma, {}}};
};

}  // namespace cqpoll::detail
