#pragma once

#include <chrono>
#include <mutex>

#include "transport/backend.h"
#include "transport/hello.h"
#include "transport/reactor.h"

namespace cqpoll::detail {

// The RDMA devices of one transport, as they come and go. On the background poller once that runs `reactor`, unless
// noted.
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

  // On the next device in turn among those that suit the peer best. Throws Error, with the reason for each, if none
  // can.
  MadeLink make_link(std::size_t index, const PollerHandle& poller, const LinkOffer* peer);

  // Any thread.
  Devices devices() const;
  std::string explain() const;

 private:
  void scan();
  void drop(const std::shared_ptr<Device>& device);
  Devices usable_devices(std::vector<std::string>& reasons);
  static Error none_usable(const std::vector<std::string>& reasons);

  const TransportOptions& options_;
  const PollerHandle background_;
  Reactor& reactor_;
  std::size_t most_seen_ = 0;
  std::size_t turn_ = 0;
  std::chrono::steady_clock::time_point scanned_at_;

  mutable std::mutex mutex_;  // for changes, and for other threads' reading
  Devices devices_;
  std::vector<std::string> passed_over_;
};

}  // namespace cqpoll::detail
