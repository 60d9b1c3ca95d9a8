#pragma once

#include <infiniband/verbs.h>

#include <functional>

#include "mock_verbs/cm/id.h"

// Call these functions without the control lock. They throw on failure.
namespace cqpoll::mock::cm {

// Takes the id's queue pair, if the id has a queue pair, to `state` with the attributes of the connection.
void move_queue_pair(Id& id, ibv_qp_state state);

// Takes the id's queue pair to RTS, and then runs `step` with the control lock held. If either fails, the queue pair
// goes to the error state.
void connect_queue_pair(Id& id, const std::function<void(CmId&)>& step);

}  // namespace cqpoll::mock::cm
