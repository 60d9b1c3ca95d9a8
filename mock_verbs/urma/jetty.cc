// Creating, connecting, flushing and deleting jetties.
#include <bit>
#include <utility>

#include "mock_verbs/fabric/reach.h"
#include "mock_verbs/fabric/text.h"
#include "mock_verbs/urma/objects.h"

using namespace cqpoll::mock;
using namespace cqpoll::mock::urma;

namespace {

void check_init_attributes(Opened& opened, Call& call, urma_jetty_cfg_t& wanted) {
  urma_jfs_cfg_t& sends = wanted.jfs_cfg;
  const Limits& limits = opened.engine->limits();
  require_mode(opened, sends.trans_mode);
  resolve_order_type(call, sends.trans_mode, sends.flag);
  call.require_or_misuse(wanted.flag.bs.share_jfr == 1 && wanted.shared.jfr != nullptr, EINVAL,
                         "a UB jetty needs share_jfr, and a JFR that was made apart");
  call.require_or_misuse(sends.jfc != nullptr, EINVAL, "it needs a JFC for its sends");
  const urma_jfr_cfg_t& receives = wanted.shared.jfr->jfr_cfg;
  call.require_or_misuse(
      receives.trans_mode == sends.trans_mode && receives.flag.bs.order_type == sends.flag.bs.order_type, EINVAL,
      "it and its JFR must agree on trans_mode and order_type");
  call.require_or_misuse(sends.depth >= 1 && sends.depth <= limits.max_qp_wr, EINVAL,
                         "depth must be from 1 to max_jfs_depth");
  call.require_or_misuse(
      sends.max_sge <= limits.max_sge && sends.max_rsge <= 1 && sends.max_inline_data <= limits.max_inline, EINVAL,
      "max_sge, max_rsge or max_inline_data is above the device's");
  call.require_or_misuse(sends.rnr_retry < 8 && sends.err_timeout < 32, EINVAL,
                         "rnr_retry is at most 7, and err_timeout 31");
  const urma_tp_type_t path = sends.priority == priority_of(URMA_CTP) ? URMA_CTP : URMA_RTP;
  call.require_or_misuse(sends.priority == priority_of(path) && has_path(opened.engine->spec(), path), EINVAL,
                         "that priority allows no path; choose one by priority_info");
  call.require_or_misuse(!opened.engine->spec().is_bonding() || opened.is_at_die_level, EOPNOTSUPP,
                         "the mock has bonding only at I/O-die level; choose that with urma_user_ctl");
  require(opened.jetties.size() < limits.max_qp, ENOMEM, "the device's max_qp is reached");
}

template <class Visit>
void for_each_queue_of(const urma_jetty_cfg_t& jetty, Visit visit) {
  visit(to_mock(jetty.jfs_cfg.jfc));
  visit(to_mock(jetty.shared.jfc));
  visit(to_mock(jetty.shared.jfr));
}

bool is_reachable(const Opened& opened, const urma_eid_t& eid, urma_tp_type_t path) {
  const Eid own{opened.engine->spec(), opened.engine->spec().ports[0].gids[opened.eid_index]};
  for (const DeviceSpec& device : opened.engine->node().fabric().machine().devices) {
    for (const GidEntry& entry : device.ports[0].gids) {
      const bool is_named = device.api == Api::urma && entry.gid == std::bit_cast<Gid>(eid);
      if (is_named && reaches(own, {device, entry}, path == URMA_CTP)) return true;
    }
  }
  return false;
}

// On udma, only RTP asks the peer: at the import for RM, and at the bind for RC. Over CTP, the first request times out.
bool fails_at_import(const Opened& opened, const urma_rjetty_t& peer) {
  const bool has_kind = opened.engine->spec().ports[0].gids[opened.eid_index].kind != GidEntry::Kind::any;
  return !has_kind || (peer.tp_type == URMA_RTP && peer.trans_mode == URMA_TM_RM);
}

}  // namespace

urma_jetty_t* urma_create_jetty(urma_context_t* context, urma_jetty_cfg_t* wanted) {
  return create<Opened>(Verb::create_qp, to_mock(context), [&](Opened& opened, Call& call) {
    check_init_attributes(opened, call, *wanted);
    urma_jetty_cfg_t kept = *wanted;
    if (kept.shared.jfc == nullptr) kept.shared.jfc = kept.shared.jfr->jfr_cfg.jfc;
    for_each_queue_of(kept, [&](const Tracked& queue) {
      call.require_alive(queue);
      call.require_or_misuse(queue.open_device == &opened, EINVAL, "its queues belong to another context");
    });

    const urma_jfs_cfg_t& sends = kept.jfs_cfg;
    call.note(std::string("mode=") + (sends.trans_mode == URMA_TM_RC ? "RC" : "RM") +
              " priority=" + std::to_string(sends.priority) + " err_timeout=" + std::to_string(sends.err_timeout));
    return opened.jetties.add(opened, sends.depth * kLockedBytesPerEntry, [&](Jetty& jetty) {
      static_cast<urma_jetty_t&>(jetty) = {context, {}, nullptr, kept};
      jetty.engine.emplace(
          opened.node(), *opened.engine, jetty,
          QueuePair::InitAttributes{.pd = opened.pd,
                                    .send_completions = &*to_mock(sends.jfc).engine,
                                    .receive_completions = &*to_mock(kept.shared.jfc).engine,
                                    .shared_receives = &*to_mock(kept.shared.jfr).engine,
                                    .capacity = {sends.depth, 0, sends.max_sge, 0, sends.max_inline_data},
                                    .continues_after_error = sends.flag.bs.error_suspend == 0});
      jetty.name = "jetty " + hex(jetty.jetty_id.id);
      for_each_queue_of(kept, [](auto& queue) { ++queue.users; });
    });
  });
}

urma_status_t urma_modify_jetty(urma_jetty_t* jetty, urma_jetty_attr_t* change) {
  return control(Verb::modify_qp, to_mock(jetty), [&](Opened&, Call& call) {
    call.require_or_misuse((change->mask & JETTY_STATE) != 0, EINVAL, "the mask needs JETTY_STATE");
    require(change->state == URMA_JETTY_STATE_ERROR, EOPNOTSUPP, "the mock's jetties only go to the error state");
    to_mock(jetty).engine->fail();
  });
}

int urma_flush_jetty(urma_jetty_t* jetty, int most, urma_cr_t* records) {
  std::size_t count = 0;
  Call call(Verb::flush_jetty, to_mock(jetty));
  const int error = call.run([&] {
    call.require_or_misuse(most >= 1 && static_cast<std::uint32_t>(most) <= jetty->jetty_cfg.jfs_cfg.depth, EINVAL,
                           "the count must be from 1 to the depth of its send queue");
    count = to_mock(jetty).engine->take_unhandled({records, static_cast<std::size_t>(most)});
    call.note("gives " + std::to_string(count));
  });
  return error != 0 ? -error : static_cast<int>(count);
}

urma_status_t urma_delete_jetty(urma_jetty_t* jetty) {
  return teardown(Verb::destroy_qp, to_mock(jetty), [&](Opened& opened, Call& call, auto& lock) {
    call.require_or_misuse(jetty->remote_jetty == nullptr, EPERM, "it is still bound; call urma_unbind_jetty first");
    const bool may_be_in_use = opened.engine->spec().is_bonding() && opened.node().fabric().settings().chaos_seed;
    require(!may_be_in_use || std::exchange(to_mock(jetty).has_refused_deletion, true), EAGAIN,
            "chaos has another thread converting one of its records");
    if (to_mock(jetty).engine->has_unhandled()) {
      call.report_misuse("it has requests that never completed; call urma_flush_jetty until that returns 0");
    }
    to_mock(jetty).engine.reset();
    lock.unlock();
    await_acknowledgements(call, opened.engine->events(), jetty);
    lock.lock();
    for_each_queue_of(jetty->jetty_cfg, [](auto& queue) { --queue.users; });
    opened.jetties.remove(opened.node(), to_mock(jetty));
  });
}

urma_target_jetty_t* urma_import_jetty(urma_context_t* context, urma_rjetty_t* peer, urma_token_t* token) {
  return create<Opened>(Verb::import_jetty, to_mock(context), [&](Opened& opened, Call& call) {
    call.note(std::string("path=") + (peer->tp_type == URMA_CTP ? "CTP" : "RTP") +
              " eid=" + text_of(std::bit_cast<Gid>(peer->jetty_id.eid)));
    const bool has_token = peer->flag.bs.token_policy != URMA_TOKEN_NONE;
    require_mode(opened, peer->trans_mode);
    resolve_order_type(call, peer->trans_mode, peer->flag);
    call.require_or_misuse(peer->type == URMA_JETTY, EINVAL, "its type must be URMA_JETTY");
    call.require_or_misuse(has_path(opened.engine->spec(), peer->tp_type), EINVAL,
                           "the device has no such tp_type for that mode; see priority_info");
    call.require_or_misuse(!has_token || token != nullptr, EINVAL, "its policy needs a token");
    const bool is_reached = is_reachable(opened, peer->jetty_id.eid, peer->tp_type) && peer->jetty_id.id >> 24 == 0;
    require(is_reached || !fails_at_import(opened, *peer), EHOSTUNREACH,
            "that path does not lead to that EID and jetty; CTP has no loopback");
    return opened.targets.add(opened, 0, [&](TargetJetty& target) {
      static_cast<urma_target_jetty_t&>(target) = {context, peer->jetty_id};
      target.peer = {peer->jetty_id, has_token ? token->token : 0, is_reached};
      target.path = peer->tp_type;
      target.mode = peer->trans_mode;
    });
  });
}

urma_status_t urma_unimport_jetty(urma_target_jetty_t* target) {
  return teardown(Verb::unimport_jetty, to_mock(target), [&](Opened& opened, Call&, auto&) {
    require(to_mock(target).users == 0, EBUSY, "a jetty is still bound to it");
    opened.targets.remove(opened.node(), to_mock(target));
  });
}

urma_status_t urma_bind_jetty(urma_jetty_t* jetty, urma_target_jetty_t* target) {
  return control(Verb::bind_jetty, to_mock(jetty), [&](Opened&, Call& call) {
    call.require_alive(to_mock(target));
    call.require_or_misuse(jetty->jetty_cfg.jfs_cfg.trans_mode == URMA_TM_RC && to_mock(target).mode == URMA_TM_RC,
                           EPERM, "only RC jetties are bound");
    call.require_or_misuse(jetty->remote_jetty == nullptr, EEXIST, "it is bound already, and has only one peer");
    call.require_or_misuse(jetty->jetty_cfg.jfs_cfg.priority == priority_of(to_mock(target).path), EINVAL,
                           "its priority does not allow the target's tp_type");
    require(to_mock(target).peer.is_reached || to_mock(target).path == URMA_CTP, EHOSTUNREACH,
            "RTP does not lead to that EID");
    to_mock(jetty).engine->bind(to_mock(target).peer);
    jetty->remote_jetty = target;
    ++to_mock(target).users;
  });
}

urma_status_t urma_unbind_jetty(urma_jetty_t* jetty) {
  return teardown(Verb::unbind_jetty, to_mock(jetty), [&](Opened&, Call& call, auto&) {
    call.require_or_misuse(jetty->remote_jetty != nullptr, EINVAL, "it is not bound");
    to_mock(jetty).engine->unbind();
    --to_mock(jetty->remote_jetty).users;
    jetty->remote_jetty = nullptr;
  });
}
