#pragma once

#include "transport/backend_api/provider.h"

namespace cqpoll::detail {

// The kernel's TCP, as a back end with one device that is always there.
class TcpProvider final : public Provider {
 public:
  constexpr explicit TcpProvider(Identity identity) : Provider(identity) {}

  Devices open(const TransportOptions& options, const BlockingPool& blocking, const Devices& open_already,
               std::vector<std::string>& passed_over) const override;
};

}  // namespace cqpoll::detail
