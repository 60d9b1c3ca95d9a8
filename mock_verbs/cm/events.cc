// Event channels, and reading and acknowledging events.
#include "mock_verbs/cm/calls.h"
#include "mock_verbs/cm/id_lifecycle.h"
#include "mock_verbs/cm/library.h"
#include "mock_verbs/cm/queues.h"
#include "mock_verbs/engine/cm_addresses.h"

using namespace cqpoll::mock;
using namespace cqpoll::mock::cm;

namespace {

struct HandedEvent : rdma_cm_event {
  CmTerms terms;
  Id* owed_by = nullptr;  // a request counts against its listener
  EventQueue* queue = nullptr;
};

void fill_parameters(HandedEvent& event) {
  Id& id = own(event.id);
  const CmTerms& terms = event.terms;
  const void* data = terms.data_length != 0 ? terms.data.data() : nullptr;
  if (!is_for_datagrams(id)) {
    // What the peer may initiate is what this end has to respond to.
    event.param.conn = {data,
                        terms.data_length,
                        terms.initiator_depth,
                        terms.responder_resources,
                        terms.flow_control,
                        terms.retry_count,
                        terms.rnr_retry_count,
                        terms.srq,
                        terms.qpn};
    return;
  }
  event.param.ud = {data, terms.data_length};
  if (event.event != RDMA_CM_EVENT_ESTABLISHED) return;
  const auto lock = id.library->lock();
  event.param.ud.ah_attr = path_between(id.library->exchange->fabric(), id.engine->source(), id.engine->destination());
  event.param.ud.qp_num = terms.qpn;
  event.param.ud.qkey = RDMA_UDP_QKEY;
}

// Returns false, having rejected the caller, if it cannot be given an id.
bool take_caller(HandedEvent& event, CmId& engine) {
  Id& listener = own(event.id);
  Id* caller = nullptr;
  try {
    caller = &add_id(library_of(listener), listener.is_synchronous ? nullptr : listener.channel, listener.context,
                     listener.ps, &engine);
    caller->type_of_service = listener.type_of_service;
    caller->ack_timeout = listener.ack_timeout;
    caller->retry_count = event.terms.retry_count;
    caller->responder_resources = event.terms.initiator_depth;
    caller->initiator_depth = event.terms.responder_resources;
    publish_addresses(*caller);
  } catch (const std::system_error&) {
    if (caller != nullptr) {
      rdma_destroy_id(caller);
      return false;
    }
    const auto lock = listener.library->lock();
    listener.library->exchange->remove(engine);
    return false;
  }
  event.listen_id = event.id;
  event.id = caller;
  return true;
}

// An id without a queue pair of its own leaves the rest to the program, and rdma_establish.
void answer_reply(HandedEvent& event) {
  Id& id = own(event.id);
  id.responder_resources = event.terms.initiator_depth;
  id.initiator_depth = event.terms.responder_resources;
  if (id.qp == nullptr) return;
  connect_queue_pair(id, [](CmId& engine) { engine.establish(); });
  event.event = RDMA_CM_EVENT_ESTABLISHED;
}

// Does what the library does before the program sees an event. Where that fails, the event becomes its error.
// Returns false if the program is not to see it.
bool follow_up(HandedEvent& event, CmId* caller) try {
  Id& id = own(event.id);
  switch (event.event) {
    case RDMA_CM_EVENT_ADDR_RESOLVED:
    case RDMA_CM_EVENT_ROUTE_RESOLVED: publish_addresses(id); return true;
    case RDMA_CM_EVENT_CONNECT_REQUEST: return take_caller(event, *caller);
    case RDMA_CM_EVENT_CONNECT_RESPONSE: answer_reply(event); return true;
    case RDMA_CM_EVENT_REJECTED: move_queue_pair(id, IBV_QPS_ERR); [[fallthrough]];
    case RDMA_CM_EVENT_DISCONNECTED: return !id.had_connect_error.load();
    default: return true;
  }
} catch (const std::system_error& error) {
  if (event.event == RDMA_CM_EVENT_REJECTED) return true;
  event.status = -error.code().value();
  own(event.id).had_connect_error.store(event.event == RDMA_CM_EVENT_CONNECT_RESPONSE);
  if (event.event == RDMA_CM_EVENT_ADDR_RESOLVED) {
    event.event = RDMA_CM_EVENT_ADDR_ERROR;
  } else if (event.event == RDMA_CM_EVENT_ROUTE_RESOLVED) {
    event.event = RDMA_CM_EVENT_ROUTE_ERROR;
  } else {
    event.event = RDMA_CM_EVENT_CONNECT_ERROR;
  }
  return true;
}

// Programs end their event threads by cancelling them, so the count is kept by a destructor.
bool wait_for_announcement(Channel& channel, Event& announcement) {
  ++channel.readers;
  const std::unique_ptr<Channel, void (*)(Channel*)> reading(&channel, [](Channel* each) { --each->readers; });
  return channel.engine->pop(announcement);
}

// Null, with errno set, if there is none.
std::unique_ptr<HandedEvent> next_event(Channel& channel) {
  for (;;) {
    Event announcement;
    if (!wait_for_announcement(channel, announcement)) return nullptr;
    Id& id = *static_cast<Id*>(announcement.subject);
    std::unique_lock lock = id.library->lock();
    const CmId::Event next = id.engine->take_event();
    lock.unlock();
    auto event = std::make_unique<HandedEvent>(
        HandedEvent{{&id, nullptr, next.type, next.status}, next.terms, &id, &*channel.engine});
    if (follow_up(*event, next.caller)) return event;
    channel.engine->acknowledge(&id, 1);
  }
}

}  // namespace

rdma_event_channel* rdma_create_event_channel() {
  Library* library = nullptr;
  const int error =
      Call(Verb::cm_create_event_channel, Dialect::verbs, nullptr, "").run([&] { library = &Library::current(); });
  if (error != 0) return nullptr;
  Channel* made = nullptr;
  call_on(Verb::cm_create_event_channel, library->home(), [&] {
    const auto lock = library->lock();
    made = library->channels.add(library->home(), 0, [&](Channel& channel) {
      channel.library = library;
      channel.fd = channel.engine.emplace().descriptor();
    });
  });
  return made;
}

void rdma_destroy_event_channel(rdma_event_channel* channel) {
  call_on(Verb::cm_destroy_event_channel, own(channel), [&] {
    Library& library = library_of(own(channel));
    const auto lock = library.lock();
    require(own(channel).users == 0, EBUSY, "ids still use it; destroy them first");
    // A thread may still sleep in rdma_get_cm_event, which the kernel would leave asleep.
    if (own(channel).readers.load() != 0) {
      library.channels.retire(library.home().node(), own(channel));
      return;
    }
    own(channel).engine.reset();
    library.channels.remove(library.home().node(), own(channel));
  });
}

int rdma_get_cm_event(rdma_event_channel* channel, rdma_cm_event** event) {
  int empty = 0;
  Call call(Verb::cm_get_cm_event, own(channel));
  const int error = call.run([&] {
    require(!own(channel).home->node().is_inherited(), EIO,
            "the channel was made before a fork, and is still the parent's");
    std::unique_ptr<HandedEvent> handed = next_event(own(channel));
    if (!handed) {
      empty = errno;
      call.leave_out_of_trace();
      return;
    }
    fill_parameters(*handed);
    call.note(std::string("gives ") + rdma_event_str(handed->event) + " for " + own(handed->id).name);
    *event = handed.release();
  });
  if (empty != 0) errno = empty;
  return error != 0 || empty != 0 ? -1 : 0;
}

int rdma_ack_cm_event(rdma_cm_event* event) {
  if (event == nullptr) {
    errno = EINVAL;
    return -1;
  }
  auto* handed = static_cast<HandedEvent*>(event);
  return call_on(Verb::cm_ack_cm_event, *handed->owed_by, [&] {
    const std::unique_ptr<HandedEvent> owned(handed);
    owned->queue->acknowledge(owned->owed_by, 1);
  });
}

const char* rdma_event_str(rdma_cm_event_type event) {
#define CQPOLL_NAME(name) "RDMA_CM_EVENT_" #name
  static constexpr std::array kNames{
      CQPOLL_NAME(ADDR_RESOLVED),  CQPOLL_NAME(ADDR_ERROR),      CQPOLL_NAME(ROUTE_RESOLVED),
      CQPOLL_NAME(ROUTE_ERROR),    CQPOLL_NAME(CONNECT_REQUEST), CQPOLL_NAME(CONNECT_RESPONSE),
      CQPOLL_NAME(CONNECT_ERROR),  CQPOLL_NAME(UNREACHABLE),     CQPOLL_NAME(REJECTED),
      CQPOLL_NAME(ESTABLISHED),    CQPOLL_NAME(DISCONNECTED),    CQPOLL_NAME(DEVICE_REMOVAL),
      CQPOLL_NAME(MULTICAST_JOIN), CQPOLL_NAME(MULTICAST_ERROR), CQPOLL_NAME(ADDR_CHANGE),
      CQPOLL_NAME(TIMEWAIT_EXIT)};
  return static_cast<std::size_t>(event) < kNames.size() ? kNames[event] : "UNKNOWN EVENT";
}
