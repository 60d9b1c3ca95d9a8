#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace cqpoll::mock {

// clang-format off
#define CQPOLL_MOCK_VERBS(X)                                                                \
  X(open_device) X(close_device) X(query_device) X(query_port) X(query_gid) X(query_pkey)   \
  X(alloc_pd) X(dealloc_pd) X(reg_mr) X(dereg_mr)                                           \
  X(create_comp_channel) X(destroy_comp_channel) X(create_cq) X(resize_cq) X(destroy_cq)    \
  X(create_srq) X(modify_srq) X(query_srq) X(destroy_srq)                                   \
  X(create_qp) X(modify_qp) X(query_qp) X(destroy_qp)                                       \
  X(post_send) X(post_recv) X(post_srq_recv) X(poll_cq) X(req_notify_cq)                    \
  X(get_cq_event) X(ack_cq_events) X(get_async_event) X(ack_async_event)
// clang-format on
#define CQPOLL_MOCK_ENUMERATOR(name) name,
#define CQPOLL_MOCK_NAME(name) "ibv_" #name,

// The calls that are counted, traced and open to faults. Variants, such as ibv_reg_mr_iova, count as the plain call.
enum class Verb : std::uint8_t { CQPOLL_MOCK_VERBS(CQPOLL_MOCK_ENUMERATOR) };
inline constexpr std::array kVerbNames{CQPOLL_MOCK_VERBS(CQPOLL_MOCK_NAME)};

inline const char* name_of(Verb verb) { return kVerbNames[static_cast<std::size_t>(verb)]; }

// With or without "ibv_". Throws, listing the names.
Verb parse_verb(std::string_view name);

// ibv_wc_status, without "IBV_WC_".
inline constexpr std::array kStatusNames{
    "SUCCESS",          "LOC_LEN_ERR",       "LOC_QP_OP_ERR",     "LOC_EEC_OP_ERR",
    "LOC_PROT_ERR",     "WR_FLUSH_ERR",      "MW_BIND_ERR",       "BAD_RESP_ERR",
    "LOC_ACCESS_ERR",   "REM_INV_REQ_ERR",   "REM_ACCESS_ERR",    "REM_OP_ERR",
    "RETRY_EXC_ERR",    "RNR_RETRY_EXC_ERR", "LOC_RDD_VIOL_ERR",  "REM_INV_RD_REQ_ERR",
    "REM_ABORT_ERR",    "INV_EECN_ERR",      "INV_EEC_STATE_ERR", "FATAL_ERR",
    "RESP_TIMEOUT_ERR", "GENERAL_ERR"};

}  // namespace cqpoll::mock
