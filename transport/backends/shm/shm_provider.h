#pragma once

#include "transport/backend_api/provider.h"

namespace cqpoll::detail {

// Shared memory between two processes on one host, as a back end with one device that is always there.
class ShmProvider final : public Provider {
 public:
  constexpr explicit ShmProvider(Identity identity) : Provider(identity) {}

  Devices open(const TransportOptions& options, const BlockingPool& blocking, const Devices& open_already,
               std::vector<std::string>& passed_over) const override;
  std::string describe(std::string_view link_address) const override;
};

}  // namespace cqpoll::detail
