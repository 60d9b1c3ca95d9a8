#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "mock_verbs/fabric/fault.h"
#include "mock_verbs/fabric/link_state.h"

namespace cqpoll::mock {

// Selects how bytes reach another process. With `automatic`, small messages are staged, and the kernel copies the rest
// if it allows cross-process copies.
enum class CopyPath : std::uint8_t { automatic, kernel, agent };

// These settings are fixed when a launch begins.
struct Settings {
  // Whether calls and requests are counted, checked, traced and open to faults. If not, those features cost nothing.
  bool instrumented = false;
  bool strict = false;
  bool trace = false;
  std::optional<std::uint64_t> chaos_seed;
  CopyPath copy_path = CopyPath::automatic;
  std::array<char, 16> vendor{};              // The profile that a TestFabric of this launch gives its devices, if any.
  std::array<char, 1024> temporary_folder{};  // This holds the sysfs trees. The launcher removes it when it ends.
};
inline constexpr std::string_view kTemporaryFolderPrefix = "cqpoll-mock.";

struct ArmedFault {
  Fault fault;
  Clock::time_point armed_at;
  std::atomic<std::uint64_t> seen{0};
  std::atomic<bool> fired{false};
  std::atomic<bool> disarmed{false};
};

// The settings and faults of one launch or one test, and the counts and misuse reports that result. The processes of
// the launch share this state. Launches that share a fabric each have their own LaunchState. Any thread of any of the
// processes may use it.
class LaunchState {
 public:
  enum HoldMask : std::uint32_t { sends = 1, receives = 2 };
  using ArmHook = void (*)(void* argument, void* queue);

  explicit LaunchState(const Settings& chosen) : settings(chosen) {}

  // Arms a fault. Only one thread may call this at a time. Throws if the table of faults is full.
  void add(const Fault& fault);
  std::span<ArmedFault> faults() { return std::span(faults_).first(fault_count_.load()); }
  std::vector<std::string> unfired_faults();

  // These three functions print to standard error. Misuses and warnings are reported only in strict mode. A misuse is
  // also counted, which makes the launch fail.
  void report_misuse(const std::string& sentence);
  void warn(const std::string& sentence) const;
  void trace(const std::string& line) const;

  std::uint32_t misuse_count() const { return misuse_count_.load(); }
  // Returns the text of a misuse report. Only the texts of the first 64 reports are kept.
  std::string misuse(std::uint32_t index) const;

  const Settings settings;
  std::array<std::atomic<std::uint64_t>, kVerbNames.size()> calls{};
  std::atomic<std::uint32_t> held{0};
  std::atomic<bool> has_opened_device{false};

  // The process `hook_pid` calls `hook` before it arms a completion queue. The pointers are valid only in that process.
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

// Prints one line to standard error with a single write, so that the lines of several processes do not mix.
void print_line(const std::string& line);

}  // namespace cqpoll::mock
