#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>

#include "mock_verbs/engine/messages.h"
#include "mock_verbs/fabric/fabric.h"

namespace cqpoll::mock {

// The connection manager's two port spaces, TCP and UDP. The ports belong to the fabric, and no host socket is bound. A
// claim on a port is one atomic word in shared memory, and lapses when its process dies.
class CmPorts {
  struct Claim {
    std::uint64_t incarnation : 32;  // 0 means that there is no claim.
    std::uint64_t slot : 8;
    std::uint64_t families : 2;
    std::uint64_t address_hash : 22;  // 0 means the wildcard address.
  };
  struct Release {
    void operator()(std::atomic<Claim>* claim) const { claim->store({}); }
  };

 public:
  using Lease = std::unique_ptr<std::atomic<Claim>, Release>;

  CmPorts(const Fabric& fabric, std::uint32_t own_slot);

  // Claims the port for as long as the lease exists. If `address.port` is 0, chooses a free port and stores it there.
  // Throws if the port is taken.
  Lease claim(bool for_datagrams, CmAddress& address, bool ipv6_only);
  // Returns the process that has claimed the address and port, if there is such a process.
  std::optional<CmCommId> holder_of(bool for_datagrams, const CmAddress& address) const;

 private:
  // At most this many addresses can share one port number.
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
