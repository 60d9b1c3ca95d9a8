#pragma once

#include <infiniband/verbs.h>

#include "runtime/system.h"

// Event handling for a completion channel, shared by the transport and by make_verbs_source().
namespace cqpoll::detail {

// Reads all waiting events from a non-blocking channel. Each event is acknowledged at once, on the CQ that it names, so
// that destroying a CQ never waits for an acknowledgement. Returns false if the channel is broken.
inline bool consume_channel_events(ibv_comp_channel* channel) {
  ibv_cq* cq = nullptr;
  void* cq_context = nullptr;
  for (;;) {
    if (ibv_get_cq_event(channel, &cq, &cq_context) != 0) return errno == EAGAIN || errno == EINTR;
    ibv_ack_cq_events(cq, 1);
  }
}

}  // namespace cqpoll::detail
