// The printable names of the verbs enumerations.
#include <infiniband/verbs.h>

#include <array>
#include <cstddef>

namespace {

template <std::size_t Count>
const char* look_up(const std::array<const char*, Count>& names, int value) {
  return static_cast<std::size_t>(value) < Count ? names[static_cast<std::size_t>(value)] : "unknown";
}

}  // namespace

const char* ibv_wc_status_str(ibv_wc_status status) {
  static constexpr std::array kNames{"success",
                                     "local length error",
                                     "local QP operation error",
                                     "local EE context operation error",
                                     "local protection error",
                                     "Work Request Flushed Error",
                                     "memory management operation error",
                                     "bad response error",
                                     "local access error",
                                     "remote invalid request error",
                                     "remote access error",
                                     "remote operation error",
                                     "transport retry counter exceeded",
                                     "RNR retry counter exceeded",
                                     "local RDD violation error",
                                     "remote invalid RD request",
                                     "aborted error",
                                     "invalid EE context number",
                                     "invalid EE context state",
                                     "fatal error",
                                     "response timeout error",
                                     "general error",
                                     "TM error",
                                     "TM software rendezvous"};
  return look_up(kNames, status);
}

const char* ibv_event_type_str(ibv_event_type event) {
  static constexpr std::array kNames{"CQ error",
                                     "local work queue catastrophic error",
                                     "invalid request local work queue error",
                                     "local access violation work queue error",
                                     "communication established",
                                     "send queue drained",
                                     "path migrated",
                                     "path migration request error",
                                     "local catastrophic error",
                                     "port active",
                                     "port error",
                                     "LID change",
                                     "P_Key change",
                                     "SM change",
                                     "SRQ catastrophic error",
                                     "SRQ limit reached",
                                     "last WQE reached",
                                     "client reregistration",
                                     "GID table change",
                                     "WQ fatal"};
  return look_up(kNames, event);
}

const char* ibv_port_state_str(ibv_port_state port_state) {
  static constexpr std::array kNames{"no state change (NOP)", "down", "init", "armed", "active", "active defer"};
  return look_up(kNames, port_state);
}

const char* ibv_node_type_str(ibv_node_type node_type) {
  static constexpr std::array kNames{"unknown", "InfiniBand channel adapter", "InfiniBand switch", "InfiniBand router",
                                     "iWARP NIC"};
  return look_up(kNames, node_type);
}
