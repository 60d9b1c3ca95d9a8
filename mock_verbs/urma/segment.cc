// Registering memory, and importing a peer's memory.
#include <unistd.h>

#include "mock_verbs/fabric/text.h"
#include "mock_verbs/urma/objects.h"

using namespace cqpoll::mock;
using namespace cqpoll::mock::urma;

namespace {

// A segment's token id is the engine's key XORed with this mask, so an importer recovers the key only with the right
// token.
std::uint32_t mask_of(unsigned policy, std::uint32_t token) {
  return policy != URMA_TOKEN_NONE ? (token + 1) * 0x9e37'79b1 : 0;
}

}  // namespace

urma_target_seg_t* urma_register_seg(urma_context_t* context, urma_seg_cfg_t* wanted) {
  return create<Opened>(Verb::reg_mr, to_mock(context), [&](Opened& opened, Call& call) {
    const auto flags = wanted->flag.bs;
    const auto has = [&](unsigned right) { return (flags.access & right) != 0; };
    call.note("for " + std::to_string(wanted->len) + " bytes at " + hex(wanted->va));
    const auto page_bytes = static_cast<std::uint64_t>(::getpagesize());
    call.require_or_misuse(wanted->va != 0 && wanted->va % page_bytes == 0, EINVAL, "va must be the start of a page");
    call.require_or_misuse(!has(URMA_ACCESS_LOCAL_ONLY) || flags.access == URMA_ACCESS_LOCAL_ONLY, EINVAL,
                           "LOCAL_ONLY excludes the other rights");
    call.require_or_misuse(!has(URMA_ACCESS_WRITE) || has(URMA_ACCESS_READ), EINVAL, "WRITE needs READ");
    call.require_or_misuse(!has(URMA_ACCESS_ATOMIC) || has(URMA_ACCESS_WRITE), EINVAL, "ATOMIC needs READ and WRITE");
    call.require_or_misuse(flags.token_policy <= URMA_TOKEN_PLAIN_TEXT, EINVAL,
                           "the token policy is NONE or PLAIN_TEXT");
    call.require_or_misuse(flags.token_id_valid == 0 && wanted->token_id == nullptr, EINVAL,
                           "leave token_id to the library");
    require(opened.segments.size() < opened.engine->limits().max_mr, ENOMEM, "the device's max_mr is reached");
    if (has(URMA_ACCESS_READ) && flags.token_policy == URMA_TOKEN_NONE) {
      opened.node().fabric().launch_state().warn("urma_register_seg on " + opened.name +
                                                 ": with no token, any host on the fabric may reach this memory");
    }

    return opened.segments.add(opened, wanted->len, [&](OwnSegment& segment) {
      // Unless peers may write, udma also takes pages that are read-only (udma_segment.c in the kernel's driver).
      const bool is_writable =
          has(URMA_ACCESS_WRITE) || has_pages(reinterpret_cast<void*>(wanted->va), wanted->len, true);
      const unsigned rights = (is_writable ? unsigned{IBV_ACCESS_LOCAL_WRITE} : 0U) |
                              (has(URMA_ACCESS_READ) ? unsigned{IBV_ACCESS_REMOTE_READ} : 0U) |
                              (has(URMA_ACCESS_WRITE) ? unsigned{IBV_ACCESS_REMOTE_WRITE} : 0U);
      segment.local_key = opened.node().regions().add(
          {opened.pd, reinterpret_cast<void*>(wanted->va), wanted->len, wanted->va, rights});
      segment.name = "segment " + hex(segment.local_key);
      segment.seg = {{opened.eid, opened.uasid, wanted->va},
                     wanted->len,
                     {flags},
                     segment.local_key ^ mask_of(flags.token_policy, wanted->token_value.token)};
    });
  });
}

urma_status_t urma_unregister_seg(urma_target_seg_t* segment) {
  return teardown(Verb::dereg_mr, to_mock(segment), [&](Opened& opened, Call& call, auto&) {
    call.require_or_misuse(!to_mock(segment).is_imported, EINVAL, "it was imported, so it needs urma_unimport_seg");
    opened.node().deregister(to_mock(segment).local_key, Api::urma);
    opened.segments.remove(opened.node(), static_cast<OwnSegment&>(to_mock(segment)));
  });
}

urma_target_seg_t* urma_import_seg(urma_context_t* context, urma_seg_t* remote, urma_token_t* token,
                                   std::uint64_t /*address*/, urma_import_seg_flag_t flags) {
  return create<Opened>(Verb::import_seg, to_mock(context), [&](Opened& opened, Call& call) {
    const unsigned policy = remote->attr.bs.token_policy;
    call.require_or_misuse(policy == URMA_TOKEN_NONE || token != nullptr, EINVAL, "the segment's policy needs a token");
    require(flags.bs.mapping == 0, EOPNOTSUPP, "segments cannot be mapped");
    return opened.imported_segments.add(opened, 0, [&](ImportedSegment& segment) {
      segment.seg = *remote;
      segment.is_imported = true;
      segment.remote_key = remote->token_id ^ mask_of(policy, token != nullptr ? token->token : 0);
    });
  });
}

urma_status_t urma_unimport_seg(urma_target_seg_t* segment) {
  return teardown(Verb::unimport_seg, to_mock(segment), [&](Opened& opened, Call& call, auto&) {
    call.require_or_misuse(to_mock(segment).is_imported, EINVAL, "it was registered, so it needs urma_unregister_seg");
    opened.imported_segments.remove(opened.node(), static_cast<ImportedSegment&>(to_mock(segment)));
  });
}
