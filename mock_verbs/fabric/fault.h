#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <optional>
#include <string_view>

#include "mock_verbs/fabric/machine.h"
#include "mock_verbs/fabric/verb.h"

namespace cqpoll::mock {

// What one --fault=SPEC asks for. Plain data, as it is stored in shared memory.
struct Fault {
  enum class Kind : std::uint8_t { fail, status, delay, blackhole, flap, remove, memlock, exithook };
  // What is counted towards `nth`.
  enum class Trigger : std::uint8_t { none, time, call, request, message };
  static constexpr std::uint64_t kEveryTime = ~std::uint64_t{0};

  Kind kind = Kind::fail;
  Trigger trigger = Trigger::none;
  Verb verb{};
  std::uint64_t nth = 1;
  std::uint64_t times = 1;
  std::chrono::nanoseconds after{};
  std::uint64_t value = 0;                           // an errno, a status, or bytes
  std::optional<std::chrono::nanoseconds> duration;  // of a delay; of an outage, unless it lasts
  std::optional<std::uint32_t> device;               // or all
  std::optional<std::uint32_t> port;
  std::array<char, 160> spec{};
};

// Throws EINVAL, with what is wrong and the valid forms.
Fault parse_fault(std::string_view spec, const Machine& machine);

// One form a line.
extern const std::string_view kFaultForms;

}  // namespace cqpoll::mock
