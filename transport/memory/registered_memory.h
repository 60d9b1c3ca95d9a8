#pragma once

#include <functional>
#include <mutex>
#include <optional>

#include "runtime/process.h"
#include "runtime/resource.h"
#include "transport/backends/rdma/rdma_device.h"
#include "transport/wire/remote_key.h"

// A user's own memory, as the devices and the peers know it. All of it is safe on any thread.
namespace cqpoll::detail {

// One range on each device that a transport had at the time.
class RegisteredMemory {
 public:
  // Throws Error. `on_release` is called after the deregistration, which a data poller leaves to `background`.
  RegisteredMemory(const Devices& devices, std::span<std::byte> bytes, std::optional<Access> remote,
                   PollerHandle background, std::function<void()> on_release);
  ~RegisteredMemory();

  std::span<std::byte> bytes() const { return bytes_; }
  bool contains(std::span<const std::byte> part) const;
  const DeviceKeys& keys() const { return keys_; }
  std::optional<MemoryKey> key_on(std::uint64_t device_id) const { return key_in(keys_, device_id); }

 private:
  const std::span<std::byte> bytes_;
  const PollerHandle background_;
  DeviceKeys keys_;
  std::shared_ptr<std::vector<Device::Memory>> registrations_;
  std::function<void()> on_release_;
};

// The state behind a Memory: the user's share of it.
class MemoryLease final : public Resource {
 public:
  explicit MemoryLease(std::shared_ptr<const RegisteredMemory> memory) : memory_(std::move(memory)) {}

  // Null once released, and in a forked child.
  std::shared_ptr<const RegisteredMemory> get() const;
  void release(const ReleaseToken& hold) override;

 private:
  const ForkGeneration generation_;
  mutable std::mutex mutex_;
  std::shared_ptr<const RegisteredMemory> memory_;
};

}  // namespace cqpoll::detail
