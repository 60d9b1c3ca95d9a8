#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>

#include "cqpoll/connection.h"

namespace cqpoll::detail {

// A method's full name can be half of a small request, and decide whether the request is sent inline. So a channel on
// cqpoll's wire numbers the first methods that it calls, and tells each connection the numbers that it needs. A request
// with a number must go on stream 0, behind that announcement. Any thread may call, and every call may throw
// std::bad_alloc.
class MethodNumbers {
 public:
  static constexpr std::size_t kMostMethods = 32;
  static constexpr std::size_t kLongestName = 256;

  // Numbers begin at 1. Returns 0 if the method gets none.
  std::uint8_t number_of(std::string_view name) {
    const std::size_t index = index_of(name);
    return index != kMostMethods ? static_cast<std::uint8_t>(index + 1) : add(name);
  }
  // The message that tells a server what the number stands for. Numbers must be announced in order.
  Message announcement_of(std::uint8_t number) const;
  // For a server of the first release: the same request, with the name in place of the number.
  Message with_name(const Message& request, std::uint8_t number) const;

 private:
  std::size_t index_of(std::string_view name) const {
    const std::size_t count = count_.load();
    for (std::size_t index = 0; index < count; ++index) {
      if (names_[index] == name) return index;
    }
    return kMostMethods;
  }
  std::uint8_t add(std::string_view name);

  std::mutex adding_;
  std::atomic<std::size_t> count_{0};
  std::array<std::string, kMostMethods> names_;  // the first `count_` never change again
};

}  // namespace cqpoll::detail
