#pragma once

#include <cstdint>
#include <string>

#include "cqpoll/error.h"
#include "transport/memory/block.h"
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
inline constexpr Range kHelloDataSizes{0, kMaxHelloData};
inline constexpr Range kTimeoutsMs{1, 86'400'000};
inline constexpr Range kLingerTimesMs{0, kTimeoutsMs.most};

// Returns the value. Throws Error, which names the option, if the value is outside the range.
template <class Number>
std::size_t in_range(const std::string& name, Number value, Range range) {
  const auto number = static_cast<std::int64_t>(value);
  if (number >= range.least && number <= range.most) return static_cast<std::size_t>(number);
  throw Error(Errc::invalid_option, name + " must be from " + std::to_string(range.least) + " to " +
                                        std::to_string(range.most) + ", not " + std::to_string(number));
}

}  // namespace cqpoll::detail
