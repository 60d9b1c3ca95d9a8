#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace cqpoll::mock {

// The library through which a program reaches a device.
enum class Api : std::uint8_t { verbs, urma };

// The list of calls. BOTH names a verbs call and the URMA call that does the same job. VERBS, URMA and CM each name a
// call that has no counterpart in another library; CM stands for librdmacm.
// clang-format off
#define CQPOLL_MOCK_CALLS(BOTH, VERBS, URMA, CM)                                                             \
  BOTH(open_device, create_context) BOTH(close_device, delete_context) BOTH(query_device, query_device)      \
  VERBS(query_port) BOTH(query_gid, get_eid_list) VERBS(query_pkey) VERBS(alloc_pd) VERBS(dealloc_pd)        \
  BOTH(reg_mr, register_seg) BOTH(dereg_mr, unregister_seg) VERBS(reg_dmabuf_mr)                             \
  BOTH(create_comp_channel, create_jfce) BOTH(destroy_comp_channel, delete_jfce)                             \
  BOTH(create_cq, create_jfc) VERBS(resize_cq) BOTH(destroy_cq, delete_jfc)                                  \
  BOTH(create_srq, create_jfr) BOTH(modify_srq, modify_jfr) VERBS(query_srq) BOTH(destroy_srq, delete_jfr)   \
  BOTH(create_qp, create_jetty) BOTH(modify_qp, modify_jetty) VERBS(query_qp) BOTH(destroy_qp, delete_jetty) \
  BOTH(post_send, post_jetty_send_wr) VERBS(post_recv) BOTH(post_srq_recv, post_jfr_wr)                      \
  BOTH(poll_cq, poll_jfc) BOTH(req_notify_cq, rearm_jfc) BOTH(get_cq_event, wait_jfc)                        \
  BOTH(ack_cq_events, ack_jfc) BOTH(get_async_event, get_async_event) BOTH(ack_async_event, ack_async_event) \
  URMA(init) URMA(uninit) URMA(get_device_list) URMA(import_jetty) URMA(unimport_jetty) URMA(bind_jetty)     \
  URMA(unbind_jetty) URMA(flush_jetty) URMA(import_seg) URMA(unimport_seg) URMA(user_ctl)                    \
  VERBS(rereg_mr) VERBS(alloc_mw) VERBS(dealloc_mw) VERBS(create_ah) VERBS(destroy_ah)                       \
  CM(create_event_channel) CM(destroy_event_channel) CM(get_cm_event) CM(ack_cm_event) CM(create_id)         \
  CM(destroy_id) CM(migrate_id) CM(set_option) CM(bind_addr) CM(resolve_addr) CM(resolve_route) CM(listen)   \
  CM(connect) CM(accept) CM(reject) CM(establish) CM(disconnect) CM(init_qp_attr) CM(create_qp)              \
  CM(create_srq) CM(get_request)
// clang-format on
#define CQPOLL_MOCK_ENUMERATOR(name, ...) name,
#define CQPOLL_MOCK_PLAIN_ENUMERATOR(name) name,
#define CQPOLL_MOCK_CM_ENUMERATOR(name) cm_##name,
#define CQPOLL_MOCK_CM_NAME(name) Names{"rdma_" #name, ""},
#define CQPOLL_MOCK_BOTH_NAMES(verbs, urma) Names{"ibv_" #verbs, "urma_" #urma},
#define CQPOLL_MOCK_VERBS_NAME(name) Names{"ibv_" #name, ""},
#define CQPOLL_MOCK_URMA_NAME(name) Names{"", "urma_" #name},

// The names of one call or one kind of object, indexed by Api.
using Names = std::array<const char*, 2>;

// The calls that are counted, traced and open to faults. A variant, such as ibv_reg_mr_iova, counts as the plain call.
enum class Verb : std::uint8_t {
  CQPOLL_MOCK_CALLS(CQPOLL_MOCK_ENUMERATOR, CQPOLL_MOCK_PLAIN_ENUMERATOR, CQPOLL_MOCK_PLAIN_ENUMERATOR,
                    CQPOLL_MOCK_CM_ENUMERATOR)
};
inline constexpr std::array kVerbNames{
    CQPOLL_MOCK_CALLS(CQPOLL_MOCK_BOTH_NAMES, CQPOLL_MOCK_VERBS_NAME, CQPOLL_MOCK_URMA_NAME, CQPOLL_MOCK_CM_NAME)};

inline std::string name_of(Verb verb, Api api) {
  return kVerbNames[static_cast<std::size_t>(verb)][static_cast<std::size_t>(api)];
}

// Returns whether a real driver hands the call to the kernel, and usually on to the firmware. The others stay in user
// space, or only read an event.
bool is_control_call(Verb verb);

// Accepts the name of a call in either API, with or without its prefix. For an unknown name, throws an error that lists
// the valid names.
Verb parse_verb(std::string_view name);

enum class Object : std::uint8_t { context, pd, mr, channel, cq, srq, qp, import, ah, mw, cm_channel, cm_id };
inline constexpr std::array kObjectNames{Names{"context", "context"},
                                         Names{"PD", "PD"},
                                         Names{"MR", "segment"},
                                         Names{"channel", "JFCE"},
                                         Names{"CQ", "JFC"},
                                         Names{"SRQ", "JFR"},
                                         Names{"QP", "jetty"},
                                         Names{"import", "import"},
                                         Names{"AH", "AH"},
                                         Names{"MW", "MW"},
                                         Names{"CM channel", "CM channel"},
                                         Names{"CM id", "CM id"}};

inline std::string name_of(Object kind, Api api) {
  return kObjectNames[static_cast<std::size_t>(kind)][static_cast<std::size_t>(api)];
}

inline std::string name_of_request(std::uint64_t id, Api api) {
  return (api == Api::verbs ? "wr_id " : "user_ctx ") + std::to_string(id);
}

// The names of the ibv_wc_status values, without the prefix "IBV_WC_".
inline constexpr std::array kStatusNames{
    "SUCCESS",          "LOC_LEN_ERR",       "LOC_QP_OP_ERR",     "LOC_EEC_OP_ERR",
    "LOC_PROT_ERR",     "WR_FLUSH_ERR",      "MW_BIND_ERR",       "BAD_RESP_ERR",
    "LOC_ACCESS_ERR",   "REM_INV_REQ_ERR",   "REM_ACCESS_ERR",    "REM_OP_ERR",
    "RETRY_EXC_ERR",    "RNR_RETRY_EXC_ERR", "LOC_RDD_VIOL_ERR",  "REM_INV_RD_REQ_ERR",
    "REM_ABORT_ERR",    "INV_EECN_ERR",      "INV_EEC_STATE_ERR", "FATAL_ERR",
    "RESP_TIMEOUT_ERR", "GENERAL_ERR"};

}  // namespace cqpoll::mock
