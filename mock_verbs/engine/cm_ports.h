#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>

#include "mock_verbs/engine/messages.h"
#include "mock_verbs/fabric/fabric.h"

namespace cqpoll::mock {

// The connection manager's two port spaces. They belong to the fabric, and no host socket is bound. A claim is one
// word, and lapses with its process.
class CmPorts {
  struct Claim {
    std::uint64_t incarnation : 32;  // 0 for none
    std::uint64_t slot : 8;
    std::uint64_t families : 2;
    std::uint64_t address_hash : 22;  // 0 for any address
  };
  struct Release {
    void operator()(std::atomic<Claim>* claim) const { claim->store({}); }
  };

 public:
  using Lease = std::unique_ptr<std::atomic<Claim>, Release>;

  CmPorts(const Fabric& fabric, std::uint32_t own_slot);

  // Chooses `address.port` if that is 0. Throws if it is taken.
  Lease claim(bool for_datagrams, CmAddress& address, bool ipv6_only);
  // The process that has claimed the address, if any.
  std::optional<CmCommId> holder_of(bool for_datagrams, const CmAddress& address) const;

 private:
  // So many addresses can share one port number.
  using Claims = std::array<std::atomic<Claim>, 8>;
  struct Table {
    std::atomic<std::uint32_t> ports_given;
    std::array<std::array<Claims, 65536>, 2> spaces;
  };

  Claim claim_of(const CmAddress& address, bool ipv6_only) const;
  bool is_live(Claim claim) const;
  bool overlap(Claim held, Claim wanted) const;
  Lease try_claim(Claims& claims, Claim wanted);

  const Fabric& fabric_;
  const std::uint32_t own_slot_;
  const Mapping memory_;
  Table& table_;
};

}  // namespace cqpoll::mock
