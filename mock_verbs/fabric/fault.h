#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <optional>
#include <string_view>

#include "mock_verbs/fabric/machine.h"
#include "mock_verbs/fabric/verb.h"

namespace cqpoll::mock {

// The parsed form of one --fault=SPEC. It is plain data, because it is stored in shared memory.
struct Fault {
  enum class Kind : std::uint8_t { fail, status, delay, blackhole, flap, remove, memlock, exithook, oldkernel };
  // The kind of occurrence that is counted towards `nth`.
  enum class Trigger : std::uint8_t { none, time, call, control_call, request, message };
  static constexpr std::uint64_t kEveryTime = ~std::uint64_t{0};

  Kind kind = Kind::fail;
  Trigger trigger = Trigger::none;
  Verb verb{};
  std::uint64_t nth = 1;
  std::uint64_t times = 1;
  std::chrono::nanoseconds after{};
  std::uint64_t value = 0;  // Depending on the kind, this is an errno, a completion status or a number of bytes.
  // The length of a delay or an outage. An outage without a duration never ends.
  std::optional<std::chrono::nanoseconds> duration;
  std::optional<std::uint32_t> device;  // If this is empty, the fault applies to every device.
  std::optional<std::uint32_t> port;
  std::array<char, 160> spec{};
};

// If the spec is bad, throws EINVAL with a message that says what is wrong and lists the valid forms.
Fault parse_fault(std::string_view spec, const Machine& machine);

// The help text for fault specs, with one form on each line.
extern const std::string_view kFaultForms;

}  // namespace cqpoll::mock
