// Creating, migrating and destroying ids, and setting their options.
#include "mock_verbs/cm/id_lifecycle.h"

#include <cstring>

#include "mock_verbs/cm/calls.h"

using namespace cqpoll::mock;
using namespace cqpoll::mock::cm;

namespace {

// Detaches the id from its channel. Blocks until the program has acknowledged every event that it has read for the id.
// Unread and later events stay queued in the CmId.
void leave_channel(const Call& call, Id& id) {
  if (id.event != nullptr) rdma_ack_cm_event(std::exchange(id.event, nullptr));
  {
    const auto lock = id.library->lock();
    id.engine->set_event_queue(nullptr, nullptr);
  }
  await_acknowledgements(call, *to_mock(id.channel).engine, &id);
  {
    const auto lock = id.library->lock();
    --to_mock(id.channel).users;
  }
  if (id.is_synchronous) rdma_destroy_event_channel(id.channel);
}

// The caller holds the control lock.
void join_channel(Id& id, rdma_event_channel* channel, bool is_its_own) {
  id.channel = channel;
  id.is_synchronous = is_its_own;
  ++to_mock(channel).users;
  id.engine->set_event_queue(&*to_mock(channel).engine, &id);
}

rdma_event_channel* given_or_new(rdma_event_channel* channel) {
  return channel != nullptr ? channel : check_created(rdma_create_event_channel(), "rdma_create_event_channel");
}

template <class Value>
Value read_option(const void* value, std::size_t length) {
  if (length != sizeof(Value) || value == nullptr) refuse(EINVAL, "the option's value has the wrong size");
  Value copy{};
  std::memcpy(&copy, value, length);
  return copy;
}

}  // namespace

Id& cm::add_id(Library& library, rdma_event_channel* channel, void* context, rdma_port_space space, CmId* engine) {
  rdma_event_channel* const joined = given_or_new(channel);
  const auto lock = library.lock();
  return *library.ids.add(library.first_device(), 0, [&](Id& id) {
    id.library = &library;
    id.context = context;
    id.ps = space;
    id.qp_type = space == RDMA_PS_UDP ? IBV_QPT_UD : IBV_QPT_RC;
    id.engine = engine != nullptr ? engine : &library.dispatcher->add(is_for_datagrams(id));
    join_channel(id, joined, channel == nullptr);
  });
}

int rdma_create_id(rdma_event_channel* channel, rdma_cm_id** id, void* context, rdma_port_space ps) {
  Library* library = nullptr;
  const auto find = [&] { library = channel != nullptr ? &library_of(to_mock(channel)) : &Library::current(); };
  if (Call(Verb::cm_create_id, Api::verbs, nullptr, "").run(find) != 0) return -1;
  const Tracked& subject = channel != nullptr ? static_cast<Tracked&>(to_mock(channel)) : library->first_device();
  Call call(Verb::cm_create_id, subject);
  const int error = call.run([&] {
    require(ps == RDMA_PS_TCP || ps == RDMA_PS_UDP, EOPNOTSUPP, "only the TCP and UDP port spaces are supported");
    *id = &add_id(*library, channel, context, ps, nullptr);
    call.note("makes " + to_mock(*id).name);
  });
  return error != 0 ? -1 : 0;
}

int rdma_destroy_id(rdma_cm_id* id) {
  Call call(Verb::cm_destroy_id, to_mock(id));
  const int error = call.run([&] {
    Library& library = library_of(to_mock(id));
    leave_channel(call, to_mock(id));
    const auto lock = library.lock();
    library.dispatcher->remove(*to_mock(id).engine);
    library.ids.remove(library.first_device().node(), to_mock(id));
  });
  return error != 0 ? -1 : 0;
}

int rdma_migrate_id(rdma_cm_id* id, rdma_event_channel* channel) {
  Call call(Verb::cm_migrate_id, to_mock(id));
  const int error = call.run([&] {
    require(channel != nullptr || !to_mock(id).is_synchronous, EINVAL, "it is synchronous already");
    if (channel != nullptr) call.require_alive(to_mock(channel));
    rdma_event_channel* const joined = given_or_new(channel);
    leave_channel(call, to_mock(id));
    const auto lock = to_mock(id).library->lock();
    join_channel(to_mock(id), joined, channel == nullptr);
  });
  return error != 0 ? -1 : 0;
}

int rdma_set_option(rdma_cm_id* id, int level, int optname, void* optval, std::size_t optlen) {
  return call_on(Verb::cm_set_option, to_mock(id), [&] {
    require(level == RDMA_OPTION_ID, level == RDMA_OPTION_IB ? EOPNOTSUPP : ENOSYS, "only RDMA_OPTION_ID is supported");
    const auto lock = to_mock(id).library->lock();
    CmId::Options& options = to_mock(id).engine->options();
    switch (optname) {
      case RDMA_OPTION_ID_TOS: to_mock(id).type_of_service = read_option<std::uint8_t>(optval, optlen); break;
      case RDMA_OPTION_ID_ACK_TIMEOUT: to_mock(id).ack_timeout = read_option<std::uint8_t>(optval, optlen); break;
      case RDMA_OPTION_ID_REUSEADDR: options.shares_port = read_option<int>(optval, optlen) != 0; break;
      case RDMA_OPTION_ID_AFONLY: options.ipv6_only = read_option<int>(optval, optlen) != 0; break;
      default: refuse(ENOSYS, "there is no such option");
    }
  });
}
