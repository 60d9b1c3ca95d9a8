// Creating and deleting JFCEs, JFCs and JFRs.
#include <fcntl.h>

#include "mock_verbs/urma/objects.h"

using namespace cqpoll::mock;
using namespace cqpoll::mock::urma;

urma_jfce_t* urma_create_jfce(urma_context_t* context) {
  return create<Opened>(Verb::create_comp_channel, to_mock(context), [&](Opened& opened, Call&) {
    return opened.jfces.add(opened, 0, [&](Jfce& jfce) {
      jfce.urma_ctx = context;
      jfce.fd = jfce.engine.emplace().descriptor();
      ::fcntl(jfce.fd, F_SETFL, O_NONBLOCK);  // urma_wait_jfc() waits with poll(), so a read must not block.
    });
  });
}

urma_status_t urma_delete_jfce(urma_jfce_t* jfce) {
  return teardown(Verb::destroy_comp_channel, to_mock(jfce), [&](Opened& opened, Call&, auto&) {
    require(to_mock(jfce).users == 0, EBUSY, "JFCs still use it");
    to_mock(jfce).engine.reset();
    opened.jfces.remove(opened.node(), to_mock(jfce));
  });
}

urma_jfc_t* urma_create_jfc(urma_context_t* context, urma_jfc_cfg_t* wanted) {
  return create<Opened>(Verb::create_cq, to_mock(context), [&](Opened& opened, Call& call) {
    Jfce* jfce = wanted->jfce != nullptr ? &to_mock(wanted->jfce) : nullptr;
    if (jfce != nullptr) call.require_alive(*jfce);
    call.note("for " + std::to_string(wanted->depth) + " records");
    call.require_or_misuse(wanted->depth >= 1 && wanted->depth <= opened.engine->limits().max_cqe, EINVAL,
                           "depth must be from 1 to max_jfc_depth");
    call.require_or_misuse(wanted->ceqn == 0, EINVAL, "ceqn must be below ceq_cnt; zero every structure first");
    call.require_or_misuse(jfce == nullptr || jfce->open_device == &opened, EINVAL,
                           "the JFCE belongs to another context");
    require(opened.jfcs.size() < opened.engine->limits().max_cq, ENOMEM, "the device's max_cq is reached");

    return opened.jfcs.add(opened, wanted->depth * kLockedBytesPerEntry, [&](Jfc& jfc) {
      jfc.engine.emplace(*opened.engine, opened.node().queues(), wanted->depth,
                         jfce != nullptr ? &*jfce->engine : nullptr, static_cast<urma_jfc_t*>(&jfc), jfc.name);
      static_cast<urma_jfc_t&>(jfc) = {context, {opened.eid, opened.uasid, opened.node().new_number()}, *wanted};
      if (jfce != nullptr) ++jfce->users;
    });
  });
}

urma_status_t urma_delete_jfc(urma_jfc_t* jfc) {
  return teardown(Verb::destroy_cq, to_mock(jfc), [&](Opened& opened, Call& call, auto& lock) {
    require(to_mock(jfc).users == 0, EBUSY, "jetties or JFRs still use it");
    urma_jfce_t* jfce = jfc->jfc_cfg.jfce;
    to_mock(jfc).engine.reset();
    lock.unlock();
    if (jfce != nullptr) await_acknowledgements(call, *to_mock(jfce).engine, jfc);
    await_acknowledgements(call, opened.engine->events(), jfc);
    lock.lock();
    if (jfce != nullptr) --to_mock(jfce).users;
    opened.jfcs.remove(opened.node(), to_mock(jfc));
  });
}

urma_jfr_t* urma_create_jfr(urma_context_t* context, urma_jfr_cfg_t* wanted) {
  return create<Opened>(Verb::create_srq, to_mock(context), [&](Opened& opened, Call& call) {
    const Limits& limits = opened.engine->limits();
    require_mode(opened, wanted->trans_mode);
    resolve_order_type(call, wanted->trans_mode, wanted->flag);
    call.require_or_misuse(wanted->jfc != nullptr && wanted->jfc->urma_ctx == context, EINVAL,
                           "it needs a JFC of this context");
    call.require_alive(to_mock(wanted->jfc));
    call.require_or_misuse(wanted->depth >= 1 && wanted->depth <= limits.max_srq_wr, EINVAL,
                           "depth must be from 1 to max_jfr_depth");
    call.require_or_misuse(wanted->max_sge <= limits.max_sge && wanted->min_rnr_timer < 32, EINVAL,
                           "max_sge or min_rnr_timer is too large");
    call.require_or_misuse(wanted->flag.bs.token_policy <= URMA_TOKEN_PLAIN_TEXT, EINVAL,
                           "the token policy is NONE or PLAIN_TEXT");
    require(opened.jfrs.size() < limits.max_srq, ENOMEM, "the device's max_srq is reached");

    return opened.jfrs.add(opened, wanted->depth * kLockedBytesPerEntry, [&](Jfr& jfr) {
      jfr.engine.emplace(*opened.engine, opened.node().receive_queues(), opened.pd, wanted->depth, wanted->max_sge,
                         static_cast<urma_jfr_t*>(&jfr));
      static_cast<urma_jfr_t&>(jfr) = {context, {opened.eid, opened.uasid, opened.node().new_number()}, *wanted};
      ++to_mock(wanted->jfc).users;
    });
  });
}

urma_status_t urma_modify_jfr(urma_jfr_t* jfr, urma_jfr_attr_t* change) {
  return control(Verb::modify_srq, to_mock(jfr), [&](Opened&, Call& call) {
    ReceiveQueue& queue = *to_mock(jfr).engine;
    call.require_or_misuse((change->mask & (JFR_RX_THRESHOLD | JFR_STATE)) != 0, EINVAL, "the mask is empty");
    if ((change->mask & JFR_RX_THRESHOLD) != 0) {
      call.require_or_misuse(change->rx_threshold <= queue.max_wr(), EINVAL, "rx_threshold is above the depth");
      queue.arm_limit(change->rx_threshold);
    }
    if ((change->mask & JFR_STATE) == 0) return;
    require(change->state == URMA_JFR_STATE_ERROR, EOPNOTSUPP, "the mock's JFRs only go to the error state");
    to_mock(jfr).has_failed.store(true);
    while (const std::optional<Cqe> unused = queue.flush_next(0)) queue.discard(*unused);
  });
}

urma_status_t urma_delete_jfr(urma_jfr_t* jfr) {
  return teardown(Verb::destroy_srq, to_mock(jfr), [&](Opened& opened, Call& call, auto& lock) {
    require(to_mock(jfr).users == 0, EBUSY, "jetties still use it");
    to_mock(jfr).engine.reset();
    lock.unlock();
    await_acknowledgements(call, opened.engine->events(), jfr);
    lock.lock();
    --to_mock(jfr->jfr_cfg.jfc).users;
    opened.jfrs.remove(opened.node(), to_mock(jfr));
  });
}
