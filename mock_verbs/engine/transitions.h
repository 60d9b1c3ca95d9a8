#pragma once

#include <infiniband/verbs.h>

#include "mock_verbs/fabric/machine.h"

namespace cqpoll::mock {

// Returns the attributes that a queue pair has after `change` is applied under `mask`. If the state machine or the
// device forbids the change, throws an error that names the rule.
ibv_qp_attr attributes_after(ibv_qp_type type, const ibv_qp_attr& current, const ibv_qp_attr& change, int mask,
                             const DeviceSpec& device);

// Returns the local port through which packets to `address` leave. If the address is not valid on the device, throws an
// error that names the rule.
const PortSpec& check_address(const ibv_ah_attr& address, const DeviceSpec& device);

const char* name_of(ibv_qp_state state);

}  // namespace cqpoll::mock
