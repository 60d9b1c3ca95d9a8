// Event channels, and reading and acknowledging events.
#include "mock_verbs/cm/calls.h"
#include "mock_verbs/cm/id_lifecycle.h"
#include "mock_verbs/cm/library.h"
#include "mock_verbs/cm/queues.h"
#include "mock_verbs/engine/cm_addresses.h"

using namespace cqpoll::mock;
using namespace cqpoll::mock::cm;

namespace {

struct DeliveredEvent : rdma_cm_event {
  CmConnParams params;
  // The id that waits for the acknowledgement. For a CONNECT_REQUEST, this is the listener.
  Id* counted_against = nullptr;
  EventQueue* queue = nullptr;
};

void fill_parameters(DeliveredEvent& event) {
  Id& id = to_mock(event.id);
  const CmConnParams& params = event.params;
  const void* data = params.data_length != 0 ? params.data.data() : nullptr;
  if (!is_for_datagrams(id)) {
    // The two depths are swapped: the peer's initiator depth is the responder resources that this end needs.
    event.param.conn = {data,
                        params.data_length,
                        params.initiator_depth,
                        params.responder_resources,
                        params.flow_control,
                        params.retry_count,
                        params.rnr_retry_count,
                        params.srq,
                        params.qpn};
    return;
  }
  event.param.ud = {data, params.data_length};
  if (event.event != RDMA_CM_EVENT_ESTABLISHED) return;
  const auto lock = id.library->lock();
  event.param.ud.ah_attr =
      path_between(id.library->dispatcher->fabric(), id.engine->source(), id.engine->destination());
  event.param.ud.qp_num = params.qpn;
  event.param.ud.qkey = RDMA_UDP_QKEY;
}

// Creates the rdma_cm_id for a connection request, and puts the new id into the event. If that fails, rejects the
// request and returns false.
bool create_request_id(DeliveredEvent& event, CmId& engine) {
  Id& listener = to_mock(event.id);
  Id* new_id = nullptr;
  try {
    new_id = &add_id(library_of(listener), listener.is_synchronous ? nullptr : listener.channel, listener.context,
                     listener.ps, &engine);
    new_id->type_of_service = listener.type_of_service;
    new_id->ack_timeout = listener.ack_timeout;
    new_id->retry_count = event.params.retry_count;
    new_id->responder_resources = event.params.initiator_depth;
    new_id->initiator_depth = event.params.responder_resources;
    publish_addresses(*new_id);
  } catch (const std::system_error&) {
    if (new_id != nullptr) {
      rdma_destroy_id(new_id);
      return false;
    }
    const auto lock = listener.library->lock();
    listener.library->dispatcher->remove(engine);
    return false;
  }
  event.listen_id = event.id;
  event.id = new_id;
  return true;
}

// If the id has a queue pair, connects the queue pair and turns the event into ESTABLISHED. Otherwise the program has
// to connect its own queue pair and call rdma_establish().
void handle_connect_response(DeliveredEvent& event) {
  Id& id = to_mock(event.id);
  id.responder_resources = event.params.initiator_depth;
  id.initiator_depth = event.params.responder_resources;
  if (id.qp == nullptr) return;
  connect_queue_pair(id, [](CmId& engine) { engine.establish(); });
  event.event = RDMA_CM_EVENT_ESTABLISHED;
}

// Does the work that librdmacm does before the program sees an event. If the work fails, the event is replaced by the
// matching error event. Returns false if the event is to be hidden from the program.
bool preprocess(DeliveredEvent& event, CmId* new_id) try {
  Id& id = to_mock(event.id);
  switch (event.event) {
    case RDMA_CM_EVENT_ADDR_RESOLVED:
    case RDMA_CM_EVENT_ROUTE_RESOLVED: publish_addresses(id); return true;
    case RDMA_CM_EVENT_CONNECT_REQUEST: return create_request_id(event, *new_id);
    case RDMA_CM_EVENT_CONNECT_RESPONSE: handle_connect_response(event); return true;
    case RDMA_CM_EVENT_REJECTED: move_queue_pair(id, IBV_QPS_ERR); [[fallthrough]];
    case RDMA_CM_EVENT_DISCONNECTED: return !id.had_connect_error.load();
    default: return true;
  }
} catch (const std::system_error& error) {
  if (event.event == RDMA_CM_EVENT_REJECTED) return true;
  event.status = -error.code().value();
  to_mock(event.id).had_connect_error.store(event.event == RDMA_CM_EVENT_CONNECT_RESPONSE);
  if (event.event == RDMA_CM_EVENT_ADDR_RESOLVED) {
    event.event = RDMA_CM_EVENT_ADDR_ERROR;
  } else if (event.event == RDMA_CM_EVENT_ROUTE_RESOLVED) {
    event.event = RDMA_CM_EVENT_ROUTE_ERROR;
  } else {
    event.event = RDMA_CM_EVENT_CONNECT_ERROR;
  }
  return true;
}

// Programs end their event threads by cancelling them. A destructor decrements the count of readers, so that the count
// also stays right after a cancellation.
bool wait_for_notification(Channel& channel, Event& notification) {
  ++channel.readers;
  const std::unique_ptr<Channel, void (*)(Channel*)> reading(&channel, [](Channel* each) { --each->readers; });
  return channel.engine->pop(notification);
}

// Returns the next event for the program. Returns null, with errno set, if no event can be read.
std::unique_ptr<DeliveredEvent> next_event(Channel& channel) {
  for (;;) {
    Event notification;
    if (!wait_for_notification(channel, notification)) return nullptr;
    Id& id = *static_cast<Id*>(notification.subject);
    std::unique_lock lock = id.library->lock();
    const CmId::Event next = id.engine->take_event();
    lock.unlock();
    auto event = std::make_unique<DeliveredEvent>(
        DeliveredEvent{{&id, nullptr, next.type, next.status}, next.params, &id, &*channel.engine});
    if (preprocess(*event, next.new_id)) return event;
    channel.engine->acknowledge(&id, 1);
  }
}

}  // namespace

rdma_event_channel* rdma_create_event_channel() {
  Library* library = nullptr;
  const int error =
      Call(Verb::cm_create_event_channel, Api::verbs, nullptr, "").run([&] { library = &Library::current(); });
  if (error != 0) return nullptr;
  Channel* made = nullptr;
  call_on(Verb::cm_create_event_channel, library->first_device(), [&] {
    const auto lock = library->lock();
    made = library->channels.add(library->first_device(), 0, [&](Channel& channel) {
      channel.library = library;
      channel.fd = channel.engine.emplace().descriptor();
    });
  });
  return made;
}

void rdma_destroy_event_channel(rdma_event_channel* channel) {
  call_on(Verb::cm_destroy_event_channel, to_mock(channel), [&] {
    Library& library = library_of(to_mock(channel));
    const auto lock = library.lock();
    require(to_mock(channel).users == 0, EBUSY, "ids still use it; destroy them first");
    // A thread may still be blocked in rdma_get_cm_event(). The kernel would leave that thread asleep, so keep the
    // channel's memory and descriptor.
    if (to_mock(channel).readers.load() != 0) {
      library.channels.retire(library.first_device().node(), to_mock(channel));
      return;
    }
    to_mock(channel).engine.reset();
    library.channels.remove(library.first_device().node(), to_mock(channel));
  });
}

int rdma_get_cm_event(rdma_event_channel* channel, rdma_cm_event** event) {
  int empty = 0;
  Call call(Verb::cm_get_cm_event, to_mock(channel));
  const int error = call.run([&] {
    require(!to_mock(channel).open_device->node().is_inherited(), EIO,
            "the channel was made before a fork, and is still the parent's");
    std::unique_ptr<DeliveredEvent> delivered = next_event(to_mock(channel));
    if (!delivered) {
      empty = errno;
      call.leave_out_of_trace();
      return;
    }
    fill_parameters(*delivered);
    call.note(std::string("gives ") + rdma_event_str(delivered->event) + " for " + to_mock(delivered->id).name);
    *event = delivered.release();
  });
  if (empty != 0) errno = empty;
  return error != 0 || empty != 0 ? -1 : 0;
}

int rdma_ack_cm_event(rdma_cm_event* event) {
  if (event == nullptr) {
    errno = EINVAL;
    return -1;
  }
  auto* delivered = static_cast<DeliveredEvent*>(event);
  return call_on(Verb::cm_ack_cm_event, *delivered->counted_against, [&] {
    const std::unique_ptr<DeliveredEvent> owned(delivered);
    owned->queue->acknowledge(owned->counted_against, 1);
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
