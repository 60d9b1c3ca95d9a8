#pragma once

#include <bit>
#include <cstdint>

#include "transport/adapters/protobuf/codec.h"

namespace cqpoll::detail {

static_assert(std::endian::native == std::endian::little);

// The start of every RPC message on cqpoll's own wire.
struct Envelope {
  static constexpr std::uint8_t kFirstKind = 0xc1;  // the others follow in the order of Header::Kind
  static constexpr std::uint8_t kExtended = 0x10;   // is added to the kind if an Extension follows the text

  static Envelope of(Header::Kind kind, std::uint64_t call) {
    return {.kind = static_cast<std::uint8_t>(kFirstKind + static_cast<int>(kind)), .call = call};
  }

  std::uint8_t kind = 0;
  std::uint8_t code = 0;  // the Errc of a failure or a refusal, and otherwise a method's number or 0
  std::uint16_t text_size = 0;
  std::uint32_t timeout_ms = 0;
  std::uint64_t call = 0;
};
static_assert(sizeof(Envelope) == 16);

}  // namespace cqpoll::detail
