#pragma once

#include <optional>
#include <string>

namespace cqpoll::tool {

// "HOST:0" with the first address of the loopback interface, which need not be 127.0.0.1. Nothing if the interface is
// down or has no address.
std::optional<std::string> loopback_address();

}  // namespace cqpoll::tool
