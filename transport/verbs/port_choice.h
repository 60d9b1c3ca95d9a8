#pragma once

#include <cstdint>

#include "cqpoll/transport.h"
#include "transport/verbs/handles.h"

namespace cqpoll::detail {

struct ChosenPort {
  ContextHandle context;
  ibv_device_attr device{};
  std::uint8_t number = 0;
  ibv_port_attr attributes{};
  ibv_gid_entry gid{};
};

// Opens the first device and port that are usable and that the options allow. Throws Error, with the reason for each
// that was passed over.
ChosenPort choose_port(const TransportOptions& options);

}  // namespace cqpoll::detail
