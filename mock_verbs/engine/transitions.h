#pragma once

#include <infiniband/verbs.h>

#include "mock_verbs/fabric/machine.h"

namespace cqpoll::mock {

// The attributes of a queue pair after `change` is applied under `mask`. Throws, naming the rule, where the
// state machine or the device forbids it.
ibv_qp_attr attributes_after(ibv_qp_type type, const ibv_qp_attr& current, const ibv_qp_attr& change, int mask,
                             const DeviceSpec& device);

// Returns the port that packets to `address` leave by. Throws likewise.
const PortSpec& check_address(const ibv_ah_attr& address, const DeviceSpec& device);

const char* name_of(ibv_qp_state state);

}  // namespace cqpoll::mock
