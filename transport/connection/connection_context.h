#pragma once

#include <memory>

#include "cqpoll/transport.h"
#include "transport/bulk/link_maker.h"
#include "transport/connection/connection_registry.h"
#include "transport/memory/exposure.h"

namespace cqpoll::detail {

// What the connections of one transport share. Each connection keeps it alive, and with it the whole transport. Any
// thread may use it.
struct ConnectionContext {
  const TransportOptions options;
  const PollerHandle background;
  const std::shared_ptr<ExposureTable> exposures = std::make_shared<ExposureTable>();
  ConnectionRegistry registry{background};
  std::unique_ptr<LinkMaker> link_maker{};  // set before the first connection
};

}  // namespace cqpoll::detail
