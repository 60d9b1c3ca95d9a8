#pragma once

#include <cstdint>
#include <string>

#include "cqpoll/error.h"
#include "transport/memory/block.h"
#include "transport/memory/in_place_blocks.h"
#include "transport/wire/hello.h"

// The values that the transport's options may take. The flags are checked against the same ranges.
namespace cqpoll::detail {

struct Range {
  std::int64_t least;
  std::int64_t most;
};

inline constexpr Range kQueueSizes{1, Hello::kMaxWindow};
inline constexpr Range kBufferSizes{Hello::kMinBufferSize, kLargestBlock};
inline constexpr Range kMessageSizes{0, std::int64_t{1} << 40};
inline constexpr Range kSendQueueSizes{1, std::int64_t{1} << 40};
inline constexpr Range kInPlaceSizes{0, InPlaceBlocks::kMaxBlocks* InPlaceBlocks::kBlockBytes};
inline constexpr Range kHelloDataSizes{0, kMaxHelloData};
inline constexpr Range kRailCounts{1, 64};
inline constexpr Range kStreamWindows{2, Hello::kMaxWindow};
inline constexpr Range kTimeoutsMs{1, 86'400'000};
inline constexpr Range kLingerTimesMs{0, kTimeoutsMs.most};
inline constexpr Range kTrafficClasses{0, 255};
inline constexpr Range kServiceLevels{0, 15};
inline constexpr Range kPriorities{0, 15};
inline constexpr Range kAckTimeoutsUs{8, 3'600'000'000};

// Returns the value. Throws Error, which names the option, if the value is outside the range.
template <class Number>
std::size_t in_range(const std::string& name, Number value, Range range) {
  const auto number = static_cast<std::int64_t>(value);
  if (number >= range.least && number <= range.most) return static_cast<std::size_t>(number);
  throw Error(Errc::invalid_option, name + " must be from " + std::to_string(range.least) + " to " +
                                        std::to_string(range.most) + ", not " + std::to_string(number));
}

// These two are like in_range().
inline unsigned checked_mtu(const std::string& name, std::int64_t bytes) {
  if (bytes >= 256 && bytes <= 4096 && (bytes & (bytes - 1)) == 0) return static_cast<unsigned>(bytes);
  throw Error(Errc::invalid_option, name + " must be 256, 512, 1024, 2048 or 4096, not " + std::to_string(bytes) +
                                        "; an Ethernet MTU of 1500 carries 1024, and one of 4200 or more carries 4096");
}

inline unsigned checked_pkey(const std::string& name, std::int64_t pkey) {
  if (pkey > 0 && pkey <= 0xffff && pkey != 0x8000) return static_cast<unsigned>(pkey);
  throw Error(Errc::invalid_option, name + " must be a partition's key from 0x0001 to 0xffff, other than 0x8000, not " +
                                        std::to_string(pkey) + "; it is not an index into the table");
}

}  // namespace cqpoll::detail
