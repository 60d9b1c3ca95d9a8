// Reading and acknowledging completion events and asynchronous events.
#include "mock_verbs/verbs/call.h"

using namespace cqpoll::mock;
using namespace cqpoll::mock::verbs;

void cqpoll::mock::verbs::await_acknowledgements(EventQueue& events, void* subject) {
  events.withdraw(subject);
  while (events.wait_for_acknowledgement(subject, std::chrono::seconds(1)) != 0) {
  }
}

int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** cq, void** cq_context) {
  Event event;
  if (!own(channel).engine->pop(event)) return -1;
  *cq = static_cast<ibv_cq*>(event.subject);
  *cq_context = (*cq)->cq_context;
  return 0;
}

void ibv_ack_cq_events(ibv_cq* cq, unsigned nevents) {
  if (cq->channel != nullptr) own(cq->channel).engine->acknowledge(cq, nevents);
}

int ibv_get_async_event(ibv_context* context, ibv_async_event* event) {
  Event next;
  if (!own(context).engine->events().pop(next)) return -1;
  event->event_type = static_cast<ibv_event_type>(next.type);
  event->element.cq = static_cast<ibv_cq*>(next.subject);  // the union's pointers share one place
  if (next.subject == nullptr) event->element.port_num = next.port;
  return 0;
}

void ibv_ack_async_event(ibv_async_event* event) {
  const auto acknowledge = [](auto* subject) { own(subject->context).engine->events().acknowledge(subject, 1); };
  switch (event->event_type) {
    case IBV_EVENT_CQ_ERR: return acknowledge(event->element.cq);
    case IBV_EVENT_SRQ_LIMIT_REACHED: return acknowledge(event->element.srq);
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
    case IBV_EVENT_QP_LAST_WQE_REACHED: return acknowledge(event->element.qp);
    default: return;
  }
}
