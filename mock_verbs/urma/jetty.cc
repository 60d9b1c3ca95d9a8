// Making, connecting, flushing and deleting jetties.
#include <algorithm>

#include "mock_verbs/fabric/text.h"
#include "mock_verbs/urma/objects.h"

using namespace cqpoll::mock;
using namespace cqpoll::mock::urma;

namespace {

void check_wishes(Opened& opened, Call& call, urma_jetty_cfg_t& wanted) {
  urma_jfs_cfg_t& sends = wanted.jfs_cfg;
  const Limits& limits = opened.engine->limits();
  require_mode(opened, sends.trans_mode);
  settle_order(call, sends.trans_mode, sends.flag);
  call.insist(wanted.flag.bs.share_jfr == 1 && wanted.shared.jfr != nullptr, EINVAL,
              "a UB jetty needs share_jfr, and a JFR that was made apart");
  call.insist(sends.jfc != nullptr, EINVAL, "it needs a JFC for its sends");
  const urma_jfr_cfg_t& receives = wanted.shared.jfr->jfr_cfg;
  call.insist(receives.trans_mode == sends.trans_mode && receives.flag.bs.order_type == sends.flag.bs.order_type,
              EINVAL, "it and its JFR must agree on trans_mode and order_type");
  call.insist(sends.depth >= 1 && sends.depth <= limits.max_qp_wr, EINVAL, "depth must be from 1 to max_jfs_depth");
  call.insist(sends.max_sge <= limits.max_sge && sends.max_rsge <= 1 && sends.max_inline_data <= limits.max_inline,
              EINVAL, "max_sge, max_rsge or max_inline_data is above the device's");
  call.insist(sends.rnr_retry < 8 && sends.err_timeout < 32, EINVAL, "rnr_retry is at most 7, and err_timeout 31");
  call.insist(sends.priority == priority_of(opened.engine->spec()), EINVAL,
              "that priority allows no path; choose one by priority_info");
  require(opened.jetties.size() < limits.max_qp, ENOMEM, "the device's max_qp is reached");
}

template <class Visit>
void for_each_queue_of(const urma_jetty_cfg_t& jetty, Visit visit) {
  visit(own(jetty.jfs_cfg.jfc));
  visit(own(jetty.shared.jfc));
  visit(own(jetty.shared.jfr));
}

bool is_reachable(const Opened& opened, const urma_eid_t& eid) {
  const Machine& machine = opened.engine->node().fabric().machine();
  const ibv_ah_attr address{.grh = {.dgid = std::bit_cast<ibv_gid>(eid)}, .is_global = 1};
  return std::ranges::any_of(machine.devices, [&](const DeviceSpec& device) {
    return device.dialect == Dialect::urma && device.uses_ctp == opened.engine->spec().uses_ctp &&
           device.ports[0].answers_to(address);
  });
}

}  // namespace

urma_jetty_t* cqpoll_mock::urma_create_jetty(urma_context_t* context, urma_jetty_cfg_t* wanted) {
  return create<Opened>(Verb::create_qp, own(context), [&](Opened& opened, Call& call) {
    check_wishes(opened, call, *wanted);
    urma_jetty_cfg_t kept = *wanted;
    if (kept.shared.jfc == nullptr) kept.shared.jfc = kept.shared.jfr->jfr_cfg.jfc;
    for_each_queue_of(kept, [&](const Tracked& queue) {
      call.require_alive(queue);
      call.insist(queue.home == &opened, EINVAL, "its queues belong to another context");
    });

    const urma_jfs_cfg_t& sends = kept.jfs_cfg;
    return opened.jetties.add(opened, sends.depth * kLockedBytesPerEntry, [&](Jetty& jetty) {
      static_cast<urma_jetty_t&>(jetty) = {context, {}, nullptr, kept};
      jetty.engine.emplace(opened.node(), *opened.engine, jetty,
                           QueuePair::Parts{.pd = opened.pd,
                                            .send_completions = &*own(sends.jfc).engine,
                                            .receive_completions = &*own(kept.shared.jfc).engine,
                                            .shared_receives = &*own(kept.shared.jfr).engine,
                                            .capacity = {sends.depth, 0, sends.max_sge, 0, sends.max_inline_data},
                                            .carries_on = sends.flag.bs.error_suspend == 0});
      jetty.name = "jetty " + hex(jetty.jetty_id.id);
      for_each_queue_of(kept, [](auto& queue) { ++queue.users; });
    });
  });
}

urma_status_t cqpoll_mock::urma_modify_jetty(urma_jetty_t* jetty, urma_jetty_attr_t* change) {
  return control(Verb::modify_qp, own(jetty), [&](Opened&, Call& call) {
    call.insist((change->mask & JETTY_STATE) != 0, EINVAL, "the mask needs JETTY_STATE");
    require(change->state == URMA_JETTY_STATE_ERROR, EOPNOTSUPP, "the mock's jetties only go to the error state");
    own(jetty).engine->fail();
  });
}

int cqpoll_mock::urma_flush_jetty(urma_jetty_t* jetty, int most, urma_cr_t* records) {
  std::size_t count = 0;
  Call call(Verb::flush_jetty, own(jetty));
  const int error = call.run([&] {
    call.insist(most >= 1 && static_cast<std::uint32_t>(most) <= jetty->jetty_cfg.jfs_cfg.depth, EINVAL,
                "the count must be from 1 to the depth of its send queue");
    count = own(jetty).engine->take_unhandled({records, static_cast<std::size_t>(most)});
    call.note("gives " + std::to_string(count));
  });
  return error != 0 ? -error : static_cast<int>(count);
}

urma_status_t cqpoll_mock::urma_delete_jetty(urma_jetty_t* jetty) {
  return undo(Verb::destroy_qp, own(jetty), [&](Opened& opened, Call& call, auto& lock) {
    call.insist(jetty->remote_jetty == nullptr, EPERM, "it is still bound; call urma_unbind_jetty first");
    if (own(jetty).engine->has_unhandled()) {
      call.report_misuse("it has requests that never completed; call urma_flush_jetty until that returns 0");
    }
    own(jetty).engine.reset();
    lock.unlock();
    await_acknowledgements(call, opened.engine->events(), jetty);
    lock.lock();
    for_each_queue_of(jetty->jetty_cfg, [](auto& queue) { --queue.users; });
    opened.jetties.remove(opened.node(), own(jetty));
  });
}

urma_target_jetty_t* cqpoll_mock::urma_import_jetty(urma_context_t* context, urma_rjetty_t* peer, urma_token_t* token) {
  return create<Opened>(Verb::import_jetty, own(context), [&](Opened& opened, Call& call) {
    const bool uses_ctp = opened.engine->spec().uses_ctp;
    const bool has_token = peer->flag.bs.token_policy != URMA_TOKEN_NONE;
    require_mode(opened, peer->trans_mode);
    settle_order(call, peer->trans_mode, peer->flag);
    call.insist(peer->type == URMA_JETTY, EINVAL, "its type must be URMA_JETTY");
    call.insist(peer->tp_type == (uses_ctp ? URMA_CTP : URMA_RTP), EINVAL,
                "the device has no such tp_type for that mode; see priority_info");
    call.insist(!has_token || token != nullptr, EINVAL, "its policy needs a token");
    require(is_reachable(opened, peer->jetty_id.eid) && peer->jetty_id.id >> 24 == 0, EHOSTUNREACH,
            "no device has that EID and jetty");
    require(!uses_ctp || std::bit_cast<Gid>(peer->jetty_id.eid) != std::bit_cast<Gid>(opened.eid), EHOSTUNREACH,
            "CTP has no loopback");
    return opened.targets.add(opened, 0, [&](TargetJetty& target) {
      static_cast<urma_target_jetty_t&>(target) = {context, peer->jetty_id};
      target.peer = {peer->jetty_id, has_token ? token->token : 0};
      target.mode = peer->trans_mode;
    });
  });
}

urma_status_t cqpoll_mock::urma_unimport_jetty(urma_target_jetty_t* target) {
  return undo(Verb::unimport_jetty, own(target), [&](Opened& opened, Call&, auto&) {
    require(own(target).users == 0, EBUSY, "a jetty is still bound to it");
    opened.targets.remove(opened.node(), own(target));
  });
}

urma_status_t cqpoll_mock::urma_bind_jetty(urma_jetty_t* jetty, urma_target_jetty_t* target) {
  return control(Verb::bind_jetty, own(jetty), [&](Opened&, Call& call) {
    call.require_alive(own(target));
    call.insist(jetty->jetty_cfg.jfs_cfg.trans_mode == URMA_TM_RC && own(target).mode == URMA_TM_RC, EPERM,
                "only RC jetties are bound");
    call.insist(jetty->remote_jetty == nullptr, EEXIST, "it is bound already, and has only one peer");
    own(jetty).engine->bind(own(target).peer);
    jetty->remote_jetty = target;
    ++own(target).users;
  });
}

urma_status_t cqpoll_mock::urma_unbind_jetty(urma_jetty_t* jetty) {
  return undo(Verb::unbind_jetty, own(jetty), [&](Opened&, Call& call, auto&) {
    call.insist(jetty->remote_jetty != nullptr, EINVAL, "it is not bound");
    own(jetty).engine->unbind();
    --own(jetty->remote_jetty).users;
    jetty->remote_jetty = nullptr;
  });
}
