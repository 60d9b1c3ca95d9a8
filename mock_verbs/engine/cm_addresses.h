#pragma once

#include <sys/socket.h>

#include "mock_verbs/engine/messages.h"
#include "mock_verbs/fabric/fabric.h"

// Maps IP addresses to devices. The fabric is a single machine, so only this machine's addresses can be reached.
namespace cqpoll::mock {

// Throws EAFNOSUPPORT unless the address is IPv4 or IPv6.
CmAddress cm_address_of(const sockaddr& address);
sockaddr_storage socket_address_of(const CmAddress& address);

inline bool is_any(const CmAddress& address) { return address.ip == Gid{}; }
Gid loopback_of(sa_family_t family);

// Fills in the device port that has `address.ip` as a GID. Any other address of this machine gets the first active
// port. Returns false if no port serves the address.
bool find_device(const Fabric& fabric, CmAddress& address);

const PortSpec& port_at(const Fabric& fabric, const CmAddress& address);
bool is_up(const Fabric& fabric, const CmAddress& address);
ibv_ah_attr path_between(const Fabric& fabric, const CmAddress& own, const CmAddress& peer);

}  // namespace cqpoll::mock
