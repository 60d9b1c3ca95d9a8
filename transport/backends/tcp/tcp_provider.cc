#include "transport/backends/tcp/tcp_provider.h"

#include <map>

#include "transport/backends/tcp/tcp_link.h"

namespace cqpoll::detail {
namespace {

class TcpDevice final : public Device {
 public:
  TcpDevice(const Provider& provider, const TransportOptions& options)
      : Device(provider, {"tcp"}),
        was_asked_for_(options.backend == Backend::tcp ||
                       (!options.backends.empty() && options.backends.front() == Backend::tcp)),
        sq_size_(options.sq_size) {}

  std::string explain() const override { return was_asked_for_ ? "TCP, as asked" : "TCP, for want of a device"; }

  void prepare(std::size_t shard, const PollerHandle& /*poller*/) override {
    if (!pollers_.contains(shard)) pollers_.emplace(shard, std::make_shared<TcpPoller>());
  }

  std::unique_ptr<Link> make_link(std::size_t shard, const Path& /*path*/) override {
    return std::make_unique<TcpLink>(pollers_.at(shard), sq_size_, TcpLink::Records::have_lengths);
  }

  std::unique_ptr<Link> make_unframed_link(std::size_t shard, const PollerHandle& poller,
                                           const Path& /*path*/) override {
    prepare(shard, poller);
    return std::make_unique<TcpLink>(pollers_.at(shard), sq_size_, TcpLink::Records::are_bare);
  }

 private:
  const bool was_asked_for_;
  const std::size_t sq_size_;
  std::map<std::size_t, std::shared_ptr<TcpPoller>> pollers_;  // by shard
};

}  // namespace

Devices TcpProvider::open(const TransportOptions& options, const BlockingPool& /*blocking*/,
                          const Devices& open_already, std::vector<std::string>& /*passed_over*/) const {
  if (!open_already.empty()) return {};
  return {std::make_shared<TcpDevice>(*this, options)};
}

}  // namespace cqpoll::detail
