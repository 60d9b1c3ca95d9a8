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
  ExposureCore(std::shared_ptr<ExposureTable> table, const MemoryRange& range, MemoryRegions regions, Access access);

  const RemoteKey& key() const { return key_; }
  void release(const ReleaseToken& token) override;
  // These carry out a peer's reads and writes. They return false, and move no byte, unless the exposure allows all the
  // pieces. `source` has exactly the pieces' bytes. The first throws std::bad_alloc.
  bool read(std::span<const RemotePiece> pieces, Message& reply);
  bool write(std::span<const RemotePiece> pieces, Message source);

 private:
  bool allows(Access access, std::span<const RemotePiece> pieces) const;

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
