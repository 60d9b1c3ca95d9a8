#include "mock_verbs/verbs/queue_pair_trace.h"

#include <bit>

#include "mock_verbs/engine/transitions.h"
#include "mock_verbs/fabric/text.h"

namespace cqpoll::mock::verbs {

std::string describe_change(const ibv_qp_attr& change, int mask) {
  std::string words = (mask & IBV_QP_STATE) != 0 ? std::string("to ") + name_of(change.qp_state) : "in its state";
  const auto add_text = [&](int attribute, const char* name, const std::string& value) {
    if ((mask & attribute) != 0) words.append(" ").append(name).append("=").append(value);
  };
  const auto add = [&](int attribute, const char* name, unsigned value) {
    add_text(attribute, name, std::to_string(value));
  };
  const ibv_ah_attr& path = change.ah_attr;
  add(IBV_QP_PORT, "port", change.port_num);
  add(IBV_QP_PKEY_INDEX, "pkey_index", change.pkey_index);
  add_text(IBV_QP_DEST_QPN, "dest_qp_num", hex(change.dest_qp_num));
  add(IBV_QP_PATH_MTU, "path_mtu", 128U << (change.path_mtu & 7U));
  add(IBV_QP_AV, "dlid", path.dlid);
  add(IBV_QP_AV, "service_level", path.sl);
  if ((mask & IBV_QP_AV) != 0 && path.is_global != 0) {
    add(IBV_QP_AV, "sgid_index", path.grh.sgid_index);
    add_text(IBV_QP_AV, "dgid", text_of(std::bit_cast<Gid>(path.grh.dgid)));
    add(IBV_QP_AV, "traffic_class", path.grh.traffic_class);
    add(IBV_QP_AV, "hop_limit", path.grh.hop_limit);
  }
  add(IBV_QP_TIMEOUT, "timeout", change.timeout);
  add(IBV_QP_RETRY_CNT, "retry_cnt", change.retry_cnt);
  add(IBV_QP_RNR_RETRY, "rnr_retry", change.rnr_retry);
  add(IBV_QP_MIN_RNR_TIMER, "min_rnr_timer", change.min_rnr_timer);
  add(IBV_QP_MAX_QP_RD_ATOMIC, "max_rd_atomic", change.max_rd_atomic);
  add(IBV_QP_MAX_DEST_RD_ATOMIC, "max_dest_rd_atomic", change.max_dest_rd_atomic);
  return words;
}

}  // namespace cqpoll::mock::verbs
