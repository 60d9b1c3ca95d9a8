#include "mock_verbs/engine/send_audit.h"

#include <algorithm>
#include <string_view>

#include "mock_verbs/engine/opcodes.h"
#include "mock_verbs/fabric/text.h"

namespace cqpoll::mock {

// Returns a hash of the bytes, or nothing if a key is bad. The request's own completion reports a bad key.
std::optional<std::size_t> SendAudit::digest_of(const std::vector<ibv_sge>& sges) const {
  std::size_t digest = 0;
  for (const ibv_sge& sge : sges) {
    const RegionRecord* region = node_.arena().regions.find(sge.lkey, sge.addr, sge.length);
    if (region == nullptr) return std::nullopt;
    const std::string_view bytes(reinterpret_cast<const char*>(region->translate(sge.addr)), sge.length);
    digest = digest * 31 + std::hash<std::string_view>()(bytes);
  }
  return digest;
}

void SendAudit::on_post(const ibv_send_wr& request, std::uint32_t count) {
  if ((request.send_flags & IBV_SEND_INLINE) != 0 || is_among(request.opcode, kWindowChanges)) return;
  Posted posted{count, request.wr_id, {request.sg_list, request.sg_list + request.num_sge}, {}};
  std::erase_if(posted.sges, [](const ibv_sge& sge) { return sge.length == 0; });
  if (!is_among(request.opcode, kFetches)) posted.digest = digest_of(posted.sges);
  const std::lock_guard lock(mutex_);
  posted_.push_back(std::move(posted));
}

void SendAudit::on_retire(std::uint32_t qpn, std::uint32_t count, bool succeeded) {
  const std::lock_guard lock(mutex_);
  while (!posted_.empty() && static_cast<std::int32_t>(posted_.front().count - count) <= 0) {
    const Posted posted = std::move(posted_.front());
    posted_.pop_front();
    if (!succeeded || !posted.digest || digest_of(posted.sges).value_or(*posted.digest) == *posted.digest) continue;
    node_.fabric().launch_state().report_misuse(
        name_of(Verb::post_send, api_) + " on " + name_of(Object::qp, api_) + " " + hex(qpn) + ": the buffer of " +
        name_of_request(posted.wr_id, api_) +
        " changed before its completion was polled; the device may read it until then, unless it is sent inline");
  }
}

void SendAudit::clear() {
  const std::lock_guard lock(mutex_);
  posted_.clear();
}

std::optional<std::uint64_t> SendAudit::forget_users_of(std::uint32_t key) {
  const std::lock_guard lock(mutex_);
  std::optional<std::uint64_t> wr_id;
  std::erase_if(posted_, [&](const Posted& posted) {
    const bool uses_key =
        std::any_of(posted.sges.begin(), posted.sges.end(), [key](auto sge) { return sge.lkey == key; });
    if (uses_key && !wr_id) wr_id = posted.wr_id;
    return uses_key;
  });
  return wr_id;
}

}  // namespace cqpoll::mock
