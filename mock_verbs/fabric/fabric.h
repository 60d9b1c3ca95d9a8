#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "mock_verbs/fabric/descriptor.h"
#include "mock_verbs/fabric/machine.h"
#include "mock_verbs/fabric/process_slot.h"

namespace cqpoll::mock {

// Holds Fabric::locator() for every process that is to join.
inline constexpr const char* kFabricVariable = "CQPOLL_MOCK_FABRIC";

// Slot 0 stays unused, so that no queue pair is numbered 0 or 1.
inline constexpr std::uint32_t kProcessSlots = 256;
inline constexpr std::size_t kArenaBytes = std::size_t{4} << 30;

struct FabricHeader {
  // Raise the low byte with any change to a structure in shared memory.
  static constexpr std::uint64_t kMagic = 0x6371'6d6f'636b'0001;

  std::uint64_t magic = kMagic;
  Machine machine;
  std::atomic<std::uint32_t> next_slot{0};
  std::array<ProcessSlot, kProcessSlots> slots{};
};

struct Unmap {
  std::size_t bytes = 0;
  void operator()(void* address) const;
};
using Mapping = std::unique_ptr<void, Unmap>;

// One sparse anonymous file: the header, then an arena for each process slot. It has no name in any file system, so
// it vanishes with the last process that holds it, however that process ends.
class Fabric {
 public:
  static std::shared_ptr<Fabric> create(const Machine& machine);
  static std::shared_ptr<Fabric> open(const std::string& locator);
  explicit Fabric(Descriptor file);

  FabricHeader& header() const { return *static_cast<FabricHeader*>(header_.get()); }
  ProcessSlot& slot(std::uint32_t index) const { return header().slots[index]; }
  int descriptor() const { return file_.get(); }

  // Text from which a descendant of this process can open the fabric.
  std::string locator() const;

  Mapping map_arena(std::uint32_t slot) const;
  // Gives the arena's memory back. It reads as zeros afterwards.
  void wipe_arena(std::uint32_t slot) const;

 private:
  Descriptor file_;
  Mapping header_;
};

}  // namespace cqpoll::mock
