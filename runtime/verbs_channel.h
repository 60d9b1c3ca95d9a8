#pragma once

#include <infiniband/verbs.h>

#include "runtime/system.h"

// What every user of a verbs event descriptor has to do.
namespace cqpoll::detail {

// Each event is acknowledged at once, and against the queue that it names, so no destroy ever waits for one.
// Returns false if the channel is broken.
inline bool consume_channel_events(ibv_comp_channel* channel) {
  ibv_cq* cq = nullptr;
  void* cq_context = nullptr;
  while (ibv_get_cq_event(channel, &cq, &cq_context) == 0) ibv_ack_cq_events(cq, 1);
  return errno == EAGAIN || errno == EINTR;
}

}  // namespace cqpoll::detail
