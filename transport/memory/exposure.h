#pragma once

#include <shared_mutex>
#include <unordered_map>

#include "transport/memory/registered_memory.h"
#include "transport/wire/packet.h"

// Memory that peers may read or write. Any thread may call all of this.
namespace cqpoll::detail {

class ExposureTable;

// The state behind an Exposure.
class ExposureCore final : public Resource {
 public:
  ExposureCore(std::shared_ptr<ExposureTable> table, std::span<std::byte> bytes, MemoryRegions regions, Access access);

  const RemoteKey& key() const { return key_; }
  void release(const ReleaseToken& token) override;
  // Carries out a peer's read or write. The bytes of a write follow the header in `request`, and the bytes of a read
  // are appended to `reply`. Returns false if the exposure does not allow the operation.
  bool serve(const OperationHeader& header, const Message& request, Message& reply);

 private:
  const ForkGeneration generation_;
  const std::shared_ptr<ExposureTable> table_;
  RemoteKey key_;
  std::shared_mutex mutex_;
  std::shared_ptr<RegisteredMemory> memory_;  // null once revoked
};

// All the exposures of one transport, by token. A poller looks here for an operation that no device can carry out.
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
