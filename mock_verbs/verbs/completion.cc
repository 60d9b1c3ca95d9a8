// Completion queues and their channels.
#include "mock_verbs/verbs/objects.h"

using namespace cqpoll::mock;
using namespace cqpoll::mock::verbs;

ibv_comp_channel* ibv_create_comp_channel(ibv_context* context) {
  return create(Verb::create_comp_channel, context, [&](Opened& opened, Call&) {
    return opened.channels.add(opened, 0, [&](Channel& channel) {
      channel.context = context;
      channel.fd = channel.engine.emplace().descriptor();
    });
  });
}

int ibv_destroy_comp_channel(ibv_comp_channel* channel) {
  return control(Verb::destroy_comp_channel, channel, [&](Opened& opened) {
    require(channel->refcnt == 0, EBUSY, "completion queues still use it");
    to_mock(channel).engine.reset();
    opened.channels.remove(opened.node(), to_mock(channel));
  });
}

ibv_cq* ibv_create_cq(ibv_context* context, int cqe, void* cq_context, ibv_comp_channel* channel, int comp_vector) {
  return create(Verb::create_cq, context, [&](Opened& opened, Call& call) {
    if (channel != nullptr) call.require_alive(to_mock(channel));
    const Limits& limits = opened.engine->limits();
    const auto capacity = static_cast<std::uint32_t>(cqe);
    call.note("for " + std::to_string(cqe) + " entries, comp_vector=" + std::to_string(comp_vector));
    require(capacity >= 1 && capacity <= limits.max_cqe, EINVAL, "cqe must be from 1 to the device's max_cqe");
    require(comp_vector >= 0 && comp_vector < context->num_comp_vectors, EINVAL, "there is no such comp_vector");
    require(channel == nullptr || channel->context == context, EINVAL, "the channel belongs to another context");
    require(opened.cqs.size() < limits.max_cq, ENOMEM, "the device's max_cq is reached");
    return opened.cqs.add(opened, std::uint64_t{capacity} * kLockedBytesPerEntry, [&](Cq& cq) {
      cq.engine.emplace(*opened.engine, opened.node().queues(), capacity,
                        channel != nullptr ? &*to_mock(channel).engine : nullptr, static_cast<ibv_cq*>(&cq), cq.name);
      cq.datagrams = &opened.node().datagrams();
      cq.context = context;
      cq.channel = channel;
      cq.cq_context = cq_context;
      cq.cqe = cqe;
      if (channel != nullptr) ++channel->refcnt;
    });
  });
}

int ibv_resize_cq(ibv_cq* cq, int cqe) {
  return control(Verb::resize_cq, cq, [&](Opened& opened) {
    const auto capacity = static_cast<std::uint32_t>(cqe);
    require(capacity >= 1 && capacity <= opened.engine->limits().max_cqe, EINVAL,
            "cqe must be from 1 to the device's max_cqe");
    opened.cqs.change(opened.node(), to_mock(cq), capacity * kLockedBytesPerEntry,
                      [&] { to_mock(cq).engine->resize(capacity); });
    cq->cqe = cqe;
  });
}

int ibv_destroy_cq(ibv_cq* cq) {
  Call call(Verb::destroy_cq, to_mock(cq));
  return call.run([&] {
    Opened& opened = to_mock(cq->context);
    std::unique_lock lock = lock_control(opened);
    require(to_mock(cq).users == 0, EBUSY, "queue pairs still use it");
    to_mock(cq).engine.reset();
    lock.unlock();
    if (cq->channel != nullptr) await_acknowledgements(call, *to_mock(cq->channel).engine, cq);
    await_acknowledgements(call, opened.engine->events(), cq);
    lock.lock();
    if (cq->channel != nullptr) --cq->channel->refcnt;
    opened.cqs.remove(opened.node(), to_mock(cq));
  });
}
