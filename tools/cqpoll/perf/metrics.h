#pragma once

#include <memory>
#include <string>

#include "cqpoll/transport.h"

namespace cqpoll::tool {

// Serves the transport's metrics on `address`, unless that is empty, for as long as the result is kept. Throws Error.
std::shared_ptr<void> serve_metrics(const std::string& address, const Transport& transport);

}  // namespace cqpoll::tool
