#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "transport/wire/packet.h"

namespace cqpoll::detail {

// What a peer needs in order to import a jetty. These bytes are sent in the hello.
struct UrmaAddress {
  enum Flag : std::uint8_t { rm = 1, ctp = 2, own_receives = 4 };

  std::array<std::uint8_t, 16> eid{};
  std::uint32_t uasid = 0;
  std::uint32_t jetty = 0;
  std::uint32_t token = 0;
  std::uint32_t flags = 0;

  static std::optional<UrmaAddress> parse(std::string_view bytes) {
    return bytes.size() >= sizeof(UrmaAddress) ? std::optional(load<UrmaAddress>(bytes.data())) : std::nullopt;
  }
};
static_assert(sizeof(UrmaAddress) == 32);

}  // namespace cqpoll::detail
