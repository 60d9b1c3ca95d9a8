#pragma once

#include <shared_mutex>
#include <unordered_map>

#include "transport/memory/registered_memory.h"
#include "transport/wire/packet.h"

// Memory that peers may read or write. All of it is safe on any thread.
namespace cqpoll::detail {

class ExposureTable;

// The state behind an Exposure.
class ExposureCore final : public Resource {
 public:
  ExposureCore(std::shared_ptr<ExposureTable> table, const Devices& devices, std::span<std::byte> bytes, Access access);

  const RemoteKey& key() const { return key_; }
  void release(const ReleaseToken& hold) override;
  // Carries out a peer's request, whose bytes, if it is a write, follow the header in `request`. Returns false if
  // denied.
  bool serve(const OperationHeader& header, const Message& request, Message& reply);

 private:
  const ForkGeneration generation_;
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
