#pragma once

#include <functional>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <unordered_map>

#include "runtime/process.h"
#include "runtime/resource.h"
#include "transport/rdma/device.h"
#include "transport/remote_key.h"
#include "transport/wire.h"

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
  void release(const Hold& hold) override;

 private:
  const Birth birth_;
  mutable std::mutex mutex_;
  std::shared_ptr<const RegisteredMemory> memory_;
};

class ExposureTable;

// The state behind an Exposure.
class ExposureCore final : public Resource {
 public:
  ExposureCore(std::shared_ptr<ExposureTable> table, const Devices& devices, std::span<std::byte> bytes, Access access);

  const RemoteKey& key() const { return key_; }
  void release(const Hold& hold) override;
  // Carries out a peer's request, whose bytes, if it is a write, follow the header in `request`. Returns false if
  // denied.
  bool serve(const OperationHeader& header, const Message& request, Message& reply);

 private:
  const Birth birth_;
  const std::shared_ptr<ExposureTable> table_;
  RemoteKey key_;
  std::shared_mutex mutex_;
  std::shared_ptr<RegisteredMemory> memory_;  // null once revoked
};

// What one transport has exposed, for the requests that no device carries out.
class ExposureTable {
 public:
  void add(const std::shared_ptr<ExposureCore>& exposure);
  void remove(std::uint64_t token);
  std::shared_ptr<ExposureCore> find(std::uint64_t token) const;

 private:
  mutable std::shared_mutex mutex_;
  std::unordered_map<std::uint64_t, std::weak_ptr<ExposureCore>> exposures_;
};

}  // namespace cqpoll::detail
