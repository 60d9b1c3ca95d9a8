#pragma once

#include "transport/backends/rdma/urma/urma_context.h"

// Which mode, type of path and priority a jetty gets. A Path's number is a UrmaAddress::kind().
namespace cqpoll::detail {

// See Device::paths_to().
std::vector<Path> urma_paths(const UrmaContext& context, const Destination& destination);

// Returns nothing if the device, or the options, do not allow that kind of jetty.
std::optional<std::uint8_t> priority_for(const UrmaContext& context, unsigned kind);

// Says which kinds of jetty a client would use, and for which peers.
std::string explain_urma_paths(const UrmaContext& context);

}  // namespace cqpoll::detail
