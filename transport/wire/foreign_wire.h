#pragma once

#include <cstddef>
#include <cstdint>

#include "cqpoll/connection.h"

namespace cqpoll::detail {

// Another program's protocol, whose messages follow each other in a stream of bytes. Its lanes are unframed: their
// packets have no header and no frames, and only each message's own header says where the message ends.
struct ForeignWire {
  static constexpr std::size_t kLongestHeader = 16;

  Wire name;
  std::size_t header_bytes;
  // The size of the message that begins with this header, which counts too. It is 0 if the bytes are no header.
  std::uint64_t (*message_size)(const std::byte* header);
};

}  // namespace cqpoll::detail
