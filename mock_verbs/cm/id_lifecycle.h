#pragma once

#include <rdma/rdma_cma.h>

#include "mock_verbs/cm/library.h"

namespace cqpoll::mock::cm {

// Creates an id that `library` owns. If `channel` is null, the id is synchronous and gets a channel of its own.
// `engine` is the CmId of a connection request, or null to create a new CmId. Call this without the control lock.
// Throws on failure.
Id& add_id(Library& library, rdma_event_channel* channel, void* context, rdma_port_space space, CmId* engine);

}  // namespace cqpoll::mock::cm
