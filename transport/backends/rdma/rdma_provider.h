#pragma once

#include <string>
#include <vector>

#include "transport/backends/rdma/rdma_device.h"

namespace cqpoll::detail {

// The back end for any library that implements nic.h.
class RdmaProvider final : public Provider {
 public:
  // `load` throws Error, with the reason, if the library cannot be loaded.
  constexpr RdmaProvider(Identity identity, nic::Library& (*load)()) : Provider(identity), load_(load) {}

  Devices open(const TransportOptions& options, const BlockingPool& blocking, const Devices& open_already,
               std::vector<std::string>& passed_over) const override;
  std::vector<std::string> unknown_names(const TransportOptions& options) const override;
  std::string describe(std::string_view link_address) const override { return library().describe(link_address); }
  std::optional<std::vector<int>> cpus_near_device(const TransportOptions& options) const override;

  // The doctor also uses these two, to look at ports without making a transport.
  nic::Library& library() const { return load_(); }
  // Like open(), but makes no Device of the ports.
  std::vector<OpenedPort> open_ports(const TransportOptions& options, std::vector<std::string>& passed_over,
                                     const Devices& open_already = {}) const;

 private:
  nic::Library& (*load_)();
};

}  // namespace cqpoll::detail
