#include "mock_verbs/verbs/objects.h"

using namespace cqpoll::mock;
using namespace cqpoll::mock::verbs;

ibv_srq* ibv_create_srq(ibv_pd* pd, ibv_srq_init_attr* srq_init_attr) {
  return create(Verb::create_srq, pd, [&](Opened& opened, Call&) {
    const Limits& limits = opened.engine->limits();
    const ibv_srq_attr& wanted = srq_init_attr->attr;
    require(limits.max_srq != 0, EOPNOTSUPP, "the device has no shared receive queues");
    require(wanted.max_wr >= 1 && wanted.max_wr <= limits.max_srq_wr, EINVAL, "max_wr must be from 1 to max_srq_wr");
    require(wanted.max_sge <= limits.max_sge, EINVAL, "max_sge is above the device's max_srq_sge");
    require(opened.srqs.size() < limits.max_srq, ENOMEM, "the device's max_srq is reached");
    return opened.srqs.add(opened, wanted.max_wr * kLockedBytesPerEntry, [&](Srq& srq) {
      srq.engine.emplace(*opened.engine, opened.node().receive_queues(), pd->handle, wanted.max_wr, wanted.max_sge,
                         static_cast<ibv_srq*>(&srq));
      srq.datagrams = &opened.node().datagrams();
      srq.context = pd->context;
      srq.srq_context = srq_init_attr->srq_context;
      srq.pd = pd;
      ++to_mock(pd).users;
    });
  });
}

int ibv_modify_srq(ibv_srq* srq, ibv_srq_attr* srq_attr, int srq_attr_mask) {
  return control(Verb::modify_srq, srq, [&](Opened&) {
    require((srq_attr_mask & ~IBV_SRQ_LIMIT) == 0, EINVAL, "only the limit can change: queues cannot be resized");
    if (srq_attr_mask == 0) return;
    require(srq_attr->srq_limit <= to_mock(srq).engine->max_wr(), EINVAL, "srq_limit is above max_wr");
    to_mock(srq).engine->arm_limit(srq_attr->srq_limit);
  });
}

int ibv_query_srq(ibv_srq* srq, ibv_srq_attr* srq_attr) {
  return control(Verb::query_srq, srq, [&](Opened&) {
    const ReceiveQueue& queue = *to_mock(srq).engine;
    *srq_attr = {queue.max_wr(), queue.max_sge(), queue.limit()};
  });
}

int ibv_destroy_srq(ibv_srq* srq) {
  Call call(Verb::destroy_srq, to_mock(srq));
  return call.run([&] {
    Opened& opened = to_mock(srq->context);
    std::unique_lock lock = lock_control(opened);
    require(to_mock(srq).users == 0, EBUSY, "queue pairs still use it");
    to_mock(srq).engine.reset();
    lock.unlock();
    await_acknowledgements(call, opened.engine->events(), srq);
    lock.lock();
    --to_mock(srq->pd).users;
    opened.srqs.remove(opened.node(), to_mock(srq));
  });
}
