// Reading and acknowledging completion events and asynchronous events.
#include "mock_verbs/verbs/objects.h"

using namespace cqpoll::mock;
using namespace cqpoll::mock::verbs;

namespace {

// Returns 0 or an errno. Finding the queue empty is normal, so that case throws no exception and is not traced.
template <class Handle, class Use>
int pop_event(Verb verb, Handle* handle, EventQueue& (*queue_of)(Handle*), Use use) {
  int empty = 0;
  Call call(verb, to_mock(handle));
  const int error = call.run([&] {
    Event event;
    if (queue_of(handle).pop(event)) {
      use(call, event);
      return;
    }
    empty = errno;
    call.leave_out_of_trace();
  });
  if (error != 0) return error;
  if (empty != 0) errno = empty;
  return empty;
}

template <class Handle>
void acknowledge(Verb verb, Handle* subject, unsigned count, EventQueue* (*queue_of)(Handle*)) {
  Call call(verb, to_mock(subject));
  call.run([&] {
    EventQueue* queue = queue_of(subject);
    if (count != 0 && (queue == nullptr || !queue->acknowledge(subject, count))) {
      call.report_misuse("it acknowledges more events than were read for this object");
    }
  });
}

template <class Handle>
void acknowledge_async(Handle* subject) {
  acknowledge<Handle>(Verb::ack_async_event, subject, 1,
                      [](Handle* each) { return &to_mock(each->context).engine->events(); });
}

}  // namespace

int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** cq, void** cq_context) {
  const auto queue_of = +[](ibv_comp_channel* each) -> EventQueue& { return *to_mock(each).engine; };
  const int error = pop_event(Verb::get_cq_event, channel, queue_of, [&](Call& call, const Event& event) {
    *cq = static_cast<ibv_cq*>(event.subject);
    *cq_context = (*cq)->cq_context;
    if (call.is_traced()) call.note("gives " + to_mock(*cq).name);
  });
  return error != 0 ? -1 : 0;
}

void ibv_ack_cq_events(ibv_cq* cq, unsigned nevents) {
  acknowledge<ibv_cq>(Verb::ack_cq_events, cq, nevents, [](ibv_cq* each) {
    return each->channel != nullptr ? &*to_mock(each->channel).engine : nullptr;
  });
}

int ibv_get_async_event(ibv_context* context, ibv_async_event* event) {
  const auto queue_of = +[](ibv_context* each) -> EventQueue& { return to_mock(each).engine->events(); };
  const int error = pop_event(Verb::get_async_event, context, queue_of, [&](Call& call, const Event& next) {
    event->event_type = static_cast<ibv_event_type>(next.type);
    // The union's pointers share one address, so any member will do.
    event->element.cq = static_cast<ibv_cq*>(next.subject);
    if (next.subject == nullptr) event->element.port_num = next.port;
    call.note(std::string("gives ") + ibv_event_type_str(event->event_type));
  });
  return error != 0 ? -1 : 0;
}

void ibv_ack_async_event(ibv_async_event* event) {
  switch (event->event_type) {
    case IBV_EVENT_CQ_ERR: acknowledge_async(event->element.cq); return;
    case IBV_EVENT_SRQ_LIMIT_REACHED: acknowledge_async(event->element.srq); return;
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
    case IBV_EVENT_QP_LAST_WQE_REACHED: acknowledge_async(event->element.qp); return;
    default: return;
  }
}
