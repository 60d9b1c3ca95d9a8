#include "transport/backends/shm/shm_provider.h"

#include <map>

#include "runtime/log.h"
#include "transport/backends/shm/shm_link.h"

namespace cqpoll::detail {
namespace {

class ShmDevice final : public Device {
 public:
  ShmDevice(const Provider& provider, ShmSettings settings)
      : Device(provider, {"shm"}), settings_(std::move(settings)) {}

  std::string explain() const override {
    return "shared memory, for peers " + (settings_.directory.empty()
                                              ? "on this host and in this network namespace"
                                              : "that have the directory " + in_quotes(settings_.directory));
  }

  // The path's number is the side, because the client's link is made differently from the server's.
  std::vector<Path> paths_to(const Destination& destination) const override {
    if (destination.link_address.empty()) return {{.number = static_cast<unsigned>(ShmLink::Side::client)}};
    ShmAddress::parse(destination.link_address);
    return {{.number = static_cast<unsigned>(ShmLink::Side::server)}};
  }

  void prepare(std::size_t shard, const PollerHandle& /*poller*/) override { poller_of(shard); }

  std::unique_ptr<Link> make_link(std::size_t shard, const Path& path) override {
    return std::make_unique<ShmLink>(poller_of(shard), static_cast<ShmLink::Side>(path.number));
  }

 private:
  std::shared_ptr<ShmPoller> poller_of(std::size_t shard) {
    const std::lock_guard lock(mutex_);
    std::shared_ptr<ShmPoller>& poller = pollers_[shard];
    if (!poller) poller = std::make_shared<ShmPoller>(settings_);
    return poller;
  }

  const ShmSettings settings_;
  std::mutex mutex_;
  std::map<std::size_t, std::shared_ptr<ShmPoller>> pollers_;  // by shard
};

}  // namespace

Devices ShmProvider::open(const TransportOptions& options, const BlockingPool& /*blocking*/,
                          const Devices& open_already, std::vector<std::string>& /*passed_over*/) const {
  if (!open_already.empty()) return {};
  if (!options.shm.directory.empty()) prepare_socket_directory(options.shm.directory);
  return {std::make_shared<ShmDevice>(*this, options.shm)};
}

std::string ShmProvider::describe(std::string_view link_address) const {
  return "process " + std::to_string(ShmAddress::parse(link_address).process_id);
}

}  // namespace cqpoll::detail
