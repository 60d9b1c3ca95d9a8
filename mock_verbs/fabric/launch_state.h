#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "mock_verbs/fabric/fault.h"
#include "mock_verbs/fabric/link_state.h"

namespace cqpoll::mock {

// How bytes reach another process. By default small messages are staged, and the rest go through the kernel if it
// allows.
enum class CopyPath : std::uint8_t { automatic, kernel, agent };

// Fixed when a launch begins.
struct Settings {
  // Whether calls and requests pass the instruments at all. If not, they cost nothing.
  bool instrumented = false;
  bool strict = false;
  bool trace = false;
  std::optional<std::uint64_t> chaos_seed;
  CopyPath copy_path = CopyPath::automatic;
};

struct ArmedFault {
  Fault fault;
  Clock::time_point armed_at;
  std::atomic<std::uint64_t> seen{0};
  std::atomic<bool> fired{false};
  std::atomic<bool> disarmed{false};
};

// What one launch, or one test, has asked of the mock, and what came of it. Shared by the processes of that launch;
// launches that share a fabric each have their own. Any thread of any of them may use it.
class LaunchState {
 public:
  enum HoldMask : std::uint32_t { sends = 1, receives = 2 };
  using ArmHook = void (*)(void* argument, void* queue);

  explicit LaunchState(const Settings& chosen) : settings(chosen) {}

  // One thread at a time. Throws if there are too many.
  void add(const Fault& fault);
  std::span<ArmedFault> faults() { return std::span(faults_).first(fault_count_.load()); }
  std::vector<std::string> unfired_faults();

  // All three go to standard error. A misuse counts, and so fails the launch; like a warning, only in strict mode.
  void report_misuse(const std::string& sentence);
  void warn(const std::string& sentence) const;
  void trace(const std::string& line) const;

  std::uint32_t misuse_count() const { return misuse_count_.load(); }
  // Only the first few dozen are kept word for word.
  std::string misuse(std::uint32_t index) const;

  const Settings settings;
  std::array<std::atomic<std::uint64_t>, kVerbNames.size()> calls{};
  std::atomic<std::uint32_t> held{0};

  // Code in the process `hook_pid`, which that process calls before each arming.
  std::int32_t hook_pid = 0;
  ArmHook hook = nullptr;
  void* hook_argument = nullptr;

 private:
  struct MisuseText {
    std::atomic<bool> written{false};
    std::array<char, 500> text{};
  };

  std::atomic<std::uint32_t> fault_count_{0};
  std::array<ArmedFault, 256> faults_{};
  std::atomic<std::uint32_t> misuse_count_{0};
  std::array<MisuseText, 64> misuses_{};
};

// One line on standard error, written whole, so that the lines of several processes do not mix.
void print_line(const std::string& line);

}  // namespace cqpoll::mock
