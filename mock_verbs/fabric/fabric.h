#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "mock_verbs/fabric/launch_state.h"
#include "mock_verbs/fabric/link_state.h"
#include "mock_verbs/fabric/machine.h"
#include "mock_verbs/fabric/process_slot.h"
#include "mock_verbs/fabric/shared_file.h"

namespace cqpoll::mock {

// Holds Fabric::locator() for every process that is to join.
inline constexpr const char* kFabricVariable = "CQPOLL_MOCK_FABRIC";

// Slot 0 stays unused, so that no queue pair is numbered 0 or 1.
inline constexpr std::uint32_t kProcessSlots = 256;
inline constexpr std::size_t kArenaBytes = std::size_t{4} << 30;

struct FabricHeader {
  // Raise the low byte with any change to a structure in shared memory.
  static constexpr std::uint64_t kMagic = 0x6371'6d6f'636b'0005;

  std::uint64_t magic = kMagic;
  Machine machine;
  alignas(kCacheLine) LinkState link_state;
  std::atomic<std::uint32_t> next_slot{0};
  std::array<ProcessSlot, kProcessSlots> slots{};
};

// A fabric as one launch sees it: the shared file, with its header and an arena for each process slot, and that
// launch's instruments.
class Fabric {
 public:
  static SharedFile create_file(const Machine& machine);
  // Begins a launch on the fabric in `file`.
  static std::shared_ptr<Fabric> begin(SharedFile file, const Settings& settings);
  // Joins a launch.
  static std::shared_ptr<Fabric> open(const std::string& locator);
  Fabric(SharedFile file, SharedFile launch_file);

  FabricHeader& header() const { return *static_cast<FabricHeader*>(header_.get()); }
  const Machine& machine() const { return header().machine; }
  LinkState& link_state() const { return header().link_state; }
  ProcessSlot& slot(std::uint32_t index) const { return header().slots[index]; }
  LaunchState& launch_state() const { return *static_cast<LaunchState*>(launch_state_.get()); }
  const Settings& settings() const { return launch_state().settings; }

  std::string locator() const { return file_.locator() + "," + launch_file_.locator(); }
  std::array<int, 2> descriptors() const { return {file_.descriptor(), launch_file_.descriptor()}; }

  Mapping map_arena(std::uint32_t slot) const { return file_.map(off_t{slot} * off_t{kArenaBytes}, kArenaBytes); }
  void wipe_arena(std::uint32_t slot) const { file_.wipe(off_t{slot} * off_t{kArenaBytes}, kArenaBytes); }
  // Zeros at first, and common to all processes. It lies behind the header, in the place of slot 0's arena.
  Mapping map_common_area(std::size_t bytes) const { return file_.map(kArenaBytes / 2, bytes); }
  void notify_all(Topic topic) const;

 private:
  SharedFile file_;
  SharedFile launch_file_;
  Mapping header_;
  Mapping launch_state_;
};

}  // namespace cqpoll::mock
