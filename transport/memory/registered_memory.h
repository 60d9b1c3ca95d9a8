#pragma once

#include <functional>
#include <mutex>
#include <optional>

#include "runtime/blocking_pool.h"
#include "runtime/process.h"
#include "runtime/resource.h"
#include "transport/memory/memory_range.h"
#include "transport/wire/remote_key.h"

// A user's own memory, as the devices know it. Any thread may call all of this.
namespace cqpoll::detail {

// A range of memory that is registered on one device.
struct MemoryRegion {
  std::uint64_t device_id = 0;
  MemoryKey key = 0;
  std::shared_ptr<void> handle;  // the back end's object; destroying it deregisters the range
};
using MemoryRegions = std::vector<MemoryRegion>;

// One range, with its region on each device that the transport had when the range was registered.
class RegisteredMemory {
 public:
  // `on_release` is called after the regions have been deregistered. That is slow, so a poller that destroys this
  // object leaves the deregistration to `blocking`, and `on_release` to that pool's background poller.
  RegisteredMemory(const MemoryRange& range, MemoryRegions regions, BlockingPool blocking,
                   std::function<void()> on_release);
  ~RegisteredMemory();

  std::span<std::byte> bytes() const { return range_.bytes; }
  bool is_on_gpu() const { return range_.is_on_gpu; }
  std::optional<int> numa_node() const { return range_.numa_node; }
  bool contains(std::span<const std::byte> part) const;
  const DeviceKeys& keys() const { return keys_; }
  std::optional<MemoryKey> key_on(std::uint64_t device_id) const { return key_in(keys_, device_id); }

 private:
  // What may outlive this object, until another thread has deregistered the memory.
  struct Owned {
    MemoryRegions regions;
    std::function<void()> on_release;
  };

  const MemoryRange range_;
  const BlockingPool blocking_;
  DeviceKeys keys_;
  const std::shared_ptr<Owned> owned_;
};

// The state behind a Memory. It holds the user's reference to the RegisteredMemory; messages and operations hold
// others.
class MemoryCore final : public Resource {
 public:
  explicit MemoryCore(std::shared_ptr<const RegisteredMemory> memory) : memory_(std::move(memory)) {}

  // Returns null after release(), and in a forked child.
  std::shared_ptr<const RegisteredMemory> get() const;
  void release(const ReleaseToken& token) override;

 private:
  const ForkGeneration generation_;
  mutable std::mutex mutex_;
  std::shared_ptr<const RegisteredMemory> memory_;
};

}  // namespace cqpoll::detail
