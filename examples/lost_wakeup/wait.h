#pragma once

#include <infiniband/verbs.h>
#include <poll.h>

// Returns false if no event comes within a second.
inline bool sleep_until_event(ibv_cq* cq) {
  pollfd channel{cq->channel->fd, POLLIN, 0};
  void* context = nullptr;
  if (poll(&channel, 1, 1000) != 1 || ibv_get_cq_event(cq->channel, &cq, &context) != 0) return false;
  ibv_ack_cq_events(cq, 1);
  return true;
}

inline bool wait_with_bug(ibv_cq* cq, ibv_wc& completion) {
  while (ibv_poll_cq(cq, 1, &completion) == 0) {
    ibv_req_notify_cq(cq, 0);  // a completion that came since the poll raises no event
    if (!sleep_until_event(cq)) return false;
  }
  return true;
}

inline bool wait_correctly(ibv_cq* cq, ibv_wc& completion) {
  while (ibv_poll_cq(cq, 1, &completion) == 0) {
    ibv_req_notify_cq(cq, 0);
    if (ibv_poll_cq(cq, 1, &completion) != 0) break;  // so look again
    if (!sleep_until_event(cq)) return false;
  }
  return true;
}
