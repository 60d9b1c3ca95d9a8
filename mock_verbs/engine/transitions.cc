#include "mock_verbs/engine/transitions.h"

#include <array>
#include <bit>
#include <string>

#include "mock_verbs/fabric/descriptor.h"

namespace cqpoll::mock {
namespace {

struct Transition {
  ibv_qp_state from;
  ibv_qp_state to;
  int required;
  int optional;
};

constexpr int kPort = IBV_QP_PKEY_INDEX | IBV_QP_PORT;
constexpr int kPath = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
constexpr int kReliability = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;

std::array<Transition, 6> transitions_of(ibv_qp_type type) {
  const auto if_reliable = [type](int mask) { return type == IBV_QPT_RC ? mask : 0; };
  const auto if_connected = [type](int mask) { return type != IBV_QPT_UD ? mask : 0; };
  const int protection = type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS;
  const int live = IBV_QP_CUR_STATE | protection | if_reliable(IBV_QP_MIN_RNR_TIMER) |
                   if_connected(IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE);
  return {{
      {IBV_QPS_RESET, IBV_QPS_INIT, kPort | protection, 0},
      {IBV_QPS_INIT, IBV_QPS_INIT, 0, kPort | protection},
      {IBV_QPS_INIT, IBV_QPS_RTR, if_connected(kPath) | if_reliable(IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER),
       IBV_QP_PKEY_INDEX | protection | if_connected(IBV_QP_ALT_PATH)},
      {IBV_QPS_RTR, IBV_QPS_RTS, IBV_QP_SQ_PSN | if_reliable(kReliability), live},
      {IBV_QPS_RTS, IBV_QPS_RTS, 0, live},
      {IBV_QPS_SQE, IBV_QPS_RTS, 0, IBV_QP_CUR_STATE | protection},
  }};
}

std::string names_of(int mask) {
  static constexpr std::array kNames{"STATE",
                                     "CUR_STATE",
                                     "EN_SQD_ASYNC_NOTIFY",
                                     "ACCESS_FLAGS",
                                     "PKEY_INDEX",
                                     "PORT",
                                     "QKEY",
                                     "AV",
                                     "PATH_MTU",
                                     "TIMEOUT",
                                     "RETRY_CNT",
                                     "RNR_RETRY",
                                     "RQ_PSN",
                                     "MAX_QP_RD_ATOMIC",
                                     "ALT_PATH",
                                     "MIN_RNR_TIMER",
                                     "SQ_PSN",
                                     "MAX_DEST_RD_ATOMIC",
                                     "PATH_MIG_STATE",
                                     "CAP",
                                     "DEST_QPN"};
  std::string names;
  for (unsigned bit = 0; bit < 32; ++bit) {
    if ((static_cast<unsigned>(mask) >> bit & 1) == 0) continue;
    if (!names.empty()) names += ", ";
    names += bit < kNames.size() ? std::string("IBV_QP_") + kNames[bit] : "mask bit " + std::to_string(bit);
  }
  return names;
}

Transition find_transition(ibv_qp_type type, ibv_qp_state from, ibv_qp_state to) {
  if (to == IBV_QPS_RESET || (to == IBV_QPS_ERR && from != IBV_QPS_RESET)) return {from, to, 0, 0};
  if (from == IBV_QPS_RTS && to == IBV_QPS_SQD) refuse(EOPNOTSUPP, "the SQD state is not supported");
  for (const Transition& transition : transitions_of(type)) {
    if (transition.from == from && transition.to == to) return transition;
  }
  refuse(EINVAL, std::string("a queue pair cannot go from ") + name_of(from) + " to " + name_of(to));
}

void check_mask(const Transition& transition, int mask) {
  const std::string step = std::string("going from ") + name_of(transition.from) + " to " + name_of(transition.to);
  if (const int missing = transition.required & ~mask) refuse(EINVAL, step + " also needs " + names_of(missing));
  if (const int extra = mask & ~(transition.required | transition.optional | IBV_QP_STATE)) {
    refuse(EINVAL, step + " may not set " + names_of(extra));
  }
  if ((mask & (IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE)) != 0) refuse(EOPNOTSUPP, "path migration is not supported");
}

void require(bool holds, const char* rule) {
  if (!holds) refuse(EINVAL, rule);
}

void check_path(const ibv_qp_attr& attributes, const DeviceSpec& device) {
  require(attributes.ah_attr.port_num == attributes.port_num, "ah_attr.port_num is not the queue pair's port");
  const PortSpec& port = check_address(attributes.ah_attr, device);
  require(attributes.path_mtu >= IBV_MTU_256 && attributes.path_mtu <= port.mtu, "path_mtu is above the port's MTU");
}

void check_values(const ibv_qp_attr& attributes, int mask, const DeviceSpec& device) {
  require((mask & IBV_QP_PORT) == 0 || device.port(attributes.port_num) != nullptr, "the device has no such port");
  const PortSpec* port = device.port(attributes.port_num);
  require(port == nullptr || attributes.pkey_index < port->pkey_count, "pkey_index is beyond the port's P_Key table");
  require(attributes.timeout < 32 && attributes.min_rnr_timer < 32, "timeout and min_rnr_timer are at most 31");
  require(attributes.retry_cnt < 8 && attributes.rnr_retry < 8, "retry_cnt and rnr_retry are at most 7");
  require(attributes.max_rd_atomic <= device.limits.max_rd_atomic &&
              attributes.max_dest_rd_atomic <= device.limits.max_rd_atomic,
          "max_rd_atomic or max_dest_rd_atomic is above the device's limit");
  if ((mask & IBV_QP_AV) != 0) check_path(attributes, device);
}

}  // namespace

const char* name_of(ibv_qp_state state) {
  static constexpr std::array kNames{"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"};
  return static_cast<std::size_t>(state) < kNames.size() ? kNames[state] : "an unknown state";
}

const PortSpec& check_address(const ibv_ah_attr& address, const DeviceSpec& device) {
  const PortSpec* port = device.port(address.port_num);
  if (port == nullptr) refuse(EINVAL, "ah_attr.port_num names no port of the device");
  require(address.is_global != 0 || !port->ethernet, "a RoCE port needs ah_attr.is_global and a GID");
  require(address.is_global == 0 || (address.grh.sgid_index < kMaxGids && port->gids[address.grh.sgid_index].present()),
          "ah_attr.grh.sgid_index names no GID of this port");
  if (port->ethernet && device.api == Api::verbs) {
    require(is_ipv4(port->gids[address.grh.sgid_index].gid) == is_ipv4(std::bit_cast<Gid>(address.grh.dgid)),
            "the GID at ah_attr.grh.sgid_index and the destination GID must both be IPv4, or both IPv6");
  }
  return *port;
}

ibv_qp_attr attributes_after(ibv_qp_type type, const ibv_qp_attr& current, const ibv_qp_attr& change, int mask,
                             const DeviceSpec& device) {
  const auto has = [mask](int attribute) { return (mask & attribute) != 0; };
  const ibv_qp_state to = has(IBV_QP_STATE) ? change.qp_state : current.qp_state;
  check_mask(find_transition(type, current.qp_state, to), mask);
  require(!has(IBV_QP_CUR_STATE) || change.cur_qp_state == current.qp_state, "cur_qp_state is not the current state");

  constexpr std::uint32_t k24Bits = 0xff'ffff;
  ibv_qp_attr next = to == IBV_QPS_RESET ? ibv_qp_attr{} : current;
  next.qp_state = next.cur_qp_state = to;
  next.cap = current.cap;
  if (has(IBV_QP_ACCESS_FLAGS)) next.qp_access_flags = change.qp_access_flags;
  if (has(IBV_QP_PKEY_INDEX)) next.pkey_index = change.pkey_index;
  if (has(IBV_QP_QKEY)) next.qkey = change.qkey;
  if (has(IBV_QP_PORT)) next.port_num = change.port_num;
  if (has(IBV_QP_AV)) next.ah_attr = change.ah_attr;
  if (has(IBV_QP_PATH_MTU)) next.path_mtu = change.path_mtu;
  if (has(IBV_QP_DEST_QPN)) next.dest_qp_num = change.dest_qp_num & k24Bits;
  if (has(IBV_QP_RQ_PSN)) next.rq_psn = change.rq_psn & k24Bits;
  if (has(IBV_QP_SQ_PSN)) next.sq_psn = change.sq_psn & k24Bits;
  if (has(IBV_QP_TIMEOUT)) next.timeout = change.timeout;
  if (has(IBV_QP_RETRY_CNT)) next.retry_cnt = change.retry_cnt;
  if (has(IBV_QP_RNR_RETRY)) next.rnr_retry = change.rnr_retry;
  if (has(IBV_QP_MIN_RNR_TIMER)) next.min_rnr_timer = change.min_rnr_timer;
  if (has(IBV_QP_MAX_QP_RD_ATOMIC)) next.max_rd_atomic = change.max_rd_atomic;
  if (has(IBV_QP_MAX_DEST_RD_ATOMIC)) next.max_dest_rd_atomic = change.max_dest_rd_atomic;
  check_values(next, mask, device);
  return next;
}

}  // namespace cqpoll::mock
