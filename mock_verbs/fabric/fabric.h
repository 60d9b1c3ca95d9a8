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
#include "mock_verbs/fabric/port_counters.h"
#include "mock_verbs/fabric/process_slot.h"
#include "mock_verbs/fabric/shared_file.h"

namespace cqpoll::mock {

// A process joins the fabric whose Fabric::locator() is in this environment variable.
inline constexpr const char* kFabricVariable = "CQPOLL_MOCK_FABRIC";

// Slot 0 stays unused, so that no queue pair is numbered 0 or 1.
inline constexpr std::uint32_t kProcessSlots = 256;
// Each process has an arena. A process maps an arena one extent at a time, as the arena's owner comes to use them.
inline constexpr std::size_t kExtentBytes = std::size_t{4} << 30;
inline constexpr std::size_t kArenaExtents = 128;
inline constexpr std::size_t kArenaBytes = kArenaExtents * kExtentBytes;

struct FabricHeader {
  // Increase the low byte whenever a structure in shared memory changes.
  static constexpr std::uint64_t kMagic = 0x6371'6d6f'636b'0007;

  std::uint64_t magic = kMagic;
  Machine machine;
  alignas(kCacheLine) LinkState link_state;
  std::atomic<std::uint32_t> next_slot{0};
  std::array<ProcessSlot, kProcessSlots> slots{};
  PortCounters port_counters;
};

// One launch's view of a fabric. It maps two shared files. The fabric's file holds the header and an arena for each
// process slot, and the launch's file holds the LaunchState. Any thread may call it.
class Fabric {
 public:
  static SharedFile create_file(const Machine& machine);
  // Starts a new launch on the fabric in `file`.
  static std::shared_ptr<Fabric> begin(SharedFile file, const Settings& settings);
  // Joins the existing launch that `locator` names.
  static std::shared_ptr<Fabric> open(const std::string& locator);
  Fabric(SharedFile file, SharedFile launch_file);

  FabricHeader& header() const { return *static_cast<FabricHeader*>(header_.get()); }
  const Machine& machine() const { return header().machine; }
  LinkState& link_state() const { return header().link_state; }
  PortCounters& port_counters() const { return header().port_counters; }
  ProcessSlot& slot(std::uint32_t index) const { return header().slots[index]; }
  LaunchState& launch_state() const { return *static_cast<LaunchState*>(launch_state_.get()); }
  const Settings& settings() const { return launch_state().settings; }

  std::string locator() const { return file_.locator() + "," + launch_file_.locator(); }
  // Tells this fabric from every other one on the host.
  std::uint64_t id() const { return file_.inode(); }
  std::array<int, 2> descriptors() const { return {file_.descriptor(), launch_file_.descriptor()}; }

  Mapping map_extent(std::uint32_t slot, std::size_t extent) const {
    return file_.map(static_cast<off_t>(slot * kArenaBytes + extent * kExtentBytes), kExtentBytes);
  }
  void wipe_arena(std::uint32_t slot) const { file_.wipe(off_t{slot} * off_t{kArenaBytes}, kArenaBytes); }
  // Maps memory that all processes share and that starts as zeros. It lies after the header, where the arena of the
  // unused slot 0 would be.
  Mapping map_common_area(std::size_t bytes) const { return file_.map(kArenaBytes / 2, bytes); }
  void notify_all(Topic topic) const;

 private:
  SharedFile file_;
  SharedFile launch_file_;
  Mapping header_;
  Mapping launch_state_;
};

}  // namespace cqpoll::mock
