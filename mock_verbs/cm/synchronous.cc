#include "mock_verbs/cm/synchronous.h"

#include <cstdlib>
#include <utility>

namespace cqpoll::mock::cm {

void await_event(Id& id) {
  if (id.event != nullptr) rdma_ack_cm_event(std::exchange(id.event, nullptr));
  if (rdma_get_cm_event(id.channel, &id.event) != 0) refuse_for_errno("rdma_get_cm_event");
  if (const int status = id.event->status; status != 0) {
    refuse(id.event->event == RDMA_CM_EVENT_REJECTED ? ECONNREFUSED : std::abs(status),
           rdma_event_str(id.event->event));
  }
}

}  // namespace cqpoll::mock::cm
