#pragma once

#include "mock_verbs/fabric/machine.h"

// Decides which packets the fabric delivers, from the machine's description alone. Outages are in link_state.h.
namespace cqpoll::mock {

// Returns whether `port` has the LID or the GID that `address` names.
bool answers_to(const PortSpec& port, const ibv_ah_attr& address);

// Returns whether a packet that `from` sends to `address` arrives at `to`. The address must be valid on `from`.
bool reaches(const PortSpec& from, const ibv_ah_attr& address, const PortSpec& to);

struct Eid {
  const DeviceSpec& device;
  const GidEntry& entry;
};

// Returns whether one URMA context reaches another, by CTP or else by RTP. Each device stands for a node of its own.
bool reaches(const Eid& from, const Eid& to, bool by_ctp);

// Returns whether any port of the machine would answer the ARP or neighbour discovery request for `address`.
bool has_neighbour(const Machine& machine, const PortSpec& from, const ibv_ah_attr& address);

// Two P_Keys match if they are of one partition, and at least one of them is a full member.
bool do_pkeys_match(std::uint16_t one, std::uint16_t other);

}  // namespace cqpoll::mock
