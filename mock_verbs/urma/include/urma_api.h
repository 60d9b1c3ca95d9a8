#pragma once

#include <pthread.h>

#include <cerrno>
#include <cstdint>

// The part of liburma's interface that the mock implements, with the layouts of UMDK 26.06. tests/urma/layout_test.cc
// holds the sizes and offsets. This header is only for building against the mock, and is never installed.

using urma_status_t = int;
inline constexpr urma_status_t URMA_SUCCESS = 0, URMA_EAGAIN = EAGAIN, URMA_ENOMEM = ENOMEM, URMA_ENOPERM = EPERM,
                               URMA_EINVAL = EINVAL, URMA_EEXIST = EEXIST, URMA_FAIL = 4096;
inline constexpr unsigned URMA_TOKEN_NONE = 0, URMA_TOKEN_PLAIN_TEXT = 1;
inline constexpr unsigned URMA_ACCESS_LOCAL_ONLY = 1, URMA_ACCESS_READ = 2, URMA_ACCESS_WRITE = 4,
                          URMA_ACCESS_ATOMIC = 8;

enum urma_transport_type_t { URMA_TRANSPORT_INVALID = -1, URMA_TRANSPORT_UB };
enum urma_transport_mode_t : unsigned { URMA_TM_RM = 1, URMA_TM_RC = 2, URMA_TM_UM = 4 };
enum urma_tp_type_t : unsigned { URMA_RTP, URMA_CTP, URMA_UTP };
enum urma_target_type_t : unsigned { URMA_JFR, URMA_JETTY };
enum urma_order_type_t : unsigned { URMA_DEF_ORDER, URMA_OT, URMA_OI, URMA_OL, URMA_NO };
enum urma_place_order_t : unsigned { URMA_NO_ORDER, URMA_RELAX_ORDER, URMA_STRONG_ORDER };
enum urma_port_state_t : unsigned { URMA_PORT_DOWN = 1, URMA_PORT_ACTIVE = 4 };
enum urma_jetty_state_t : unsigned {
  URMA_JETTY_STATE_RESET,
  URMA_JETTY_STATE_READY,
  URMA_JETTY_STATE_SUSPENDED,
  URMA_JETTY_STATE_ERROR
};
enum urma_jfr_state_t : unsigned { URMA_JFR_STATE_RESET, URMA_JFR_STATE_READY, URMA_JFR_STATE_ERROR };
enum urma_jetty_attr_mask_t { JETTY_STATE = 2 };
enum urma_jfr_attr_mask_t { JFR_RX_THRESHOLD = 1, JFR_STATE = 2 };
enum urma_opcode_t : unsigned {
  URMA_OPC_WRITE,
  URMA_OPC_WRITE_IMM,
  URMA_OPC_READ = 0x10,
  URMA_OPC_CAS = 0x20,
  URMA_OPC_FADD = 0x22,
  URMA_OPC_SEND = 0x40,
  URMA_OPC_SEND_IMM
};
enum urma_cr_opcode_t : unsigned {
  URMA_CR_OPC_SEND,
  URMA_CR_OPC_SEND_WITH_IMM,
  URMA_CR_OPC_SEND_WITH_INV,
  URMA_CR_OPC_WRITE_WITH_IMM
};

enum urma_cr_status_t : unsigned {
  URMA_CR_SUCCESS,
  URMA_CR_UNSUPPORTED_OPCODE_ERR,
  URMA_CR_LOC_LEN_ERR,
  URMA_CR_LOC_OPERATION_ERR,
  URMA_CR_LOC_ACCESS_ERR,
  URMA_CR_REM_RESP_LEN_ERR,
  URMA_CR_REM_UNSUPPORTED_REQ_ERR,
  URMA_CR_REM_OPERATION_ERR,
  URMA_CR_REM_ACCESS_ABORT_ERR,
  URMA_CR_ACK_TIMEOUT_ERR,
  URMA_CR_RNR_RETRY_CNT_EXC_ERR,
  URMA_CR_WR_FLUSH_ERR,
  URMA_CR_WR_SUSPEND_DONE,
  URMA_CR_WR_FLUSH_ERR_DONE,
  URMA_CR_WR_UNHANDLED,
  URMA_CR_LOC_DATA_POISON,
  URMA_CR_REM_DATA_POISON
};

enum urma_async_event_type_t : unsigned {
  URMA_EVENT_JFC_ERR,
  URMA_EVENT_JFS_ERR,
  URMA_EVENT_JFR_ERR,
  URMA_EVENT_JFR_LIMIT,
  URMA_EVENT_JETTY_ERR,
  URMA_EVENT_JETTY_LIMIT,
  URMA_EVENT_JETTY_GRP_ERR,
  URMA_EVENT_PORT_ACTIVE,
  URMA_EVENT_PORT_DOWN,
  URMA_EVENT_DEV_FATAL,
  URMA_EVENT_EID_CHANGE,
  URMA_EVENT_ELR_ERR,
  URMA_EVENT_ELR_DONE
};

// A flags word, which can be accessed either as a whole or as bit fields.
template <class Bits, class Word = std::uint32_t>
union urma_flags {
  Bits bs;
  Word value;
};

struct urma_tp_bits {
  unsigned rtp : 1, ctp : 1, utp : 1;
};
struct urma_jfc_bits {
  unsigned lock_free : 1;
};
struct urma_jfs_bits {
  unsigned lock_free : 1, error_suspend : 1, : 1, order_type : 8;
};
struct urma_jfr_bits {
  unsigned token_policy : 3, : 1, lock_free : 1, order_type : 8;
};
struct urma_jetty_bits {
  unsigned share_jfr : 1;
};
struct urma_import_jetty_bits {
  unsigned token_policy : 3, order_type : 8;
};
struct urma_seg_bits {
  unsigned token_policy : 3, cacheable : 1, : 1, access : 6, : 2, token_id_valid : 1;
};
struct urma_import_seg_bits {
  unsigned cacheable : 1, access : 6, mapping : 1;
};
struct urma_wr_bits {
  unsigned place_order : 2, comp_order : 1, fence : 1, solicited_enable : 1, complete_enable : 1, inline_flag : 1;
};
struct urma_cr_bits {
  std::uint8_t s_r : 1, jetty : 1;
};

using urma_jfc_flag_t = urma_flags<urma_jfc_bits>;
using urma_jfs_flag_t = urma_flags<urma_jfs_bits>;
using urma_jfr_flag_t = urma_flags<urma_jfr_bits>;
using urma_jetty_flag_t = urma_flags<urma_jetty_bits>;
using urma_import_jetty_flag_t = urma_flags<urma_import_jetty_bits>;
using urma_reg_seg_flag_t = urma_flags<urma_seg_bits>;
using urma_seg_attr_t = urma_flags<urma_seg_bits>;
using urma_import_seg_flag_t = urma_flags<urma_import_seg_bits>;
using urma_jfs_wr_flag_t = urma_flags<urma_wr_bits>;
using urma_cr_flag_t = urma_flags<urma_cr_bits, std::uint8_t>;

struct alignas(8) urma_eid_t {
  std::uint8_t raw[16];
};
struct urma_token_t {
  std::uint32_t token;
};
struct urma_eid_info_t {
  urma_eid_t eid;
  std::uint32_t eid_index;
};
struct urma_jetty_id_t {
  urma_eid_t eid;
  std::uint32_t uasid, id;
};
struct urma_init_attr_t;
struct urma_token_id_t;

// Fields named `unused` take the place of fields that the real structures have and the mock does not implement.
struct urma_sl_info {
  std::uint32_t SL;
  urma_flags<urma_tp_bits> tp_type;
};
struct urma_port_attr_t {
  std::uint32_t unused_0;
  urma_port_state_t state;
  std::uint32_t unused_8[3];
};

struct urma_device_cap_t {
  std::uint32_t unused_0[7];
  std::uint32_t max_jfc_depth, max_jfs_depth, max_jfr_depth, max_jfs_inline_len, max_jfs_sge, max_jfs_rsge, max_jfr_sge;
  std::uint64_t max_msg_size;
  std::uint32_t max_read_size, max_write_size;
  std::uint32_t unused_72[8];
  std::uint16_t trans_mode;
  std::uint32_t unused_108, ceq_cnt, unused_116[14];
  urma_sl_info priority_info[16];
};

struct urma_device_attr_t {
  std::uint8_t unused_0[16];
  urma_device_cap_t dev_cap;
  std::uint8_t port_cnt;
  urma_port_attr_t port_attr[8];
  std::uint32_t unused_484[2];
};

// For the objects that the library creates, only the leading fields of the real structures are declared.
struct urma_device_t {
  char name[64], path[4096];
  urma_transport_type_t type;
};

struct urma_context_t {
  urma_device_t* dev;
  void* unused_8;
  int unused_16, async_fd;
  pthread_mutex_t unused_24;
  urma_eid_t eid;
  std::uint32_t eid_index, uasid;
};

struct urma_jfce_t {
  urma_context_t* urma_ctx;
  int fd;
};
struct urma_jfc_t;
struct urma_jfr_t;
struct urma_jetty_t;
struct urma_target_seg_t;
struct urma_target_jetty_t {
  urma_context_t* urma_ctx;
  urma_jetty_id_t id;
};

struct urma_jfc_cfg_t {
  std::uint32_t depth;
  urma_jfc_flag_t flag;
  std::uint32_t ceqn;
  urma_jfce_t* jfce;
  std::uint64_t user_ctx;
};

struct urma_jfs_cfg_t {
  std::uint32_t depth;
  urma_jfs_flag_t flag;
  urma_transport_mode_t trans_mode;
  std::uint8_t priority, max_sge, max_rsge;
  std::uint32_t max_inline_data;
  std::uint8_t rnr_retry, err_timeout;
  urma_jfc_t* jfc;
  std::uint64_t user_ctx;
};

struct urma_jfr_cfg_t {
  std::uint32_t id, depth;
  urma_jfr_flag_t flag;
  urma_transport_mode_t trans_mode;
  std::uint8_t max_sge, min_rnr_timer;
  urma_jfc_t* jfc;
  urma_token_t token_value;
  std::uint64_t user_ctx;
};

struct urma_jetty_cfg_t {
  std::uint32_t id;
  urma_jetty_flag_t flag;
  urma_jfs_cfg_t jfs_cfg;
  struct {
    urma_jfr_t* jfr;
    urma_jfc_t* jfc;
  } shared;
  void* jetty_grp;
  std::uint64_t user_ctx;
};

struct urma_jfc_t {
  urma_context_t* urma_ctx;
  urma_jetty_id_t jfc_id;
  urma_jfc_cfg_t jfc_cfg;
};
struct urma_jfr_t {
  urma_context_t* urma_ctx;
  urma_jetty_id_t jfr_id;
  urma_jfr_cfg_t jfr_cfg;
};
struct urma_jetty_t {
  urma_context_t* urma_ctx;
  urma_jetty_id_t jetty_id;
  urma_target_jetty_t* remote_jetty;
  urma_jetty_cfg_t jetty_cfg;
};

struct urma_jetty_attr_t {
  std::uint32_t mask, rx_threshold;
  urma_jetty_state_t state;
};
struct urma_jfr_attr_t {
  std::uint32_t mask, rx_threshold;
  urma_jfr_state_t state;
};

struct urma_rjetty_t {
  urma_jetty_id_t jetty_id;
  urma_transport_mode_t trans_mode;
  std::uint32_t policy;
  urma_target_type_t type;
  urma_import_jetty_flag_t flag;
  urma_tp_type_t tp_type;
};

struct urma_seg_cfg_t {
  std::uint64_t va, len;
  urma_token_id_t* token_id;
  urma_token_t token_value;
  urma_reg_seg_flag_t flag;
  std::uint64_t user_ctx, iova;
};
struct [[gnu::packed]] urma_ubva_t {
  urma_eid_t eid;
  std::uint32_t uasid;
  std::uint64_t va;
};
struct urma_seg_t {
  urma_ubva_t ubva;
  std::uint64_t len;
  urma_seg_attr_t attr;
  std::uint32_t token_id;
};
struct urma_target_seg_t {
  urma_seg_t seg;
};

struct urma_sge_t {
  std::uint64_t addr;
  std::uint32_t len;
  urma_target_seg_t* tseg;
  void* user_tseg;
};
struct urma_sg_t {
  urma_sge_t* sge;
  std::uint32_t num_sge;
};
struct urma_send_wr_t {
  urma_sg_t src;
  std::uint8_t target_hint;
  std::uint64_t imm_data;
  urma_target_seg_t* tseg;
};
struct urma_rw_wr_t {
  urma_sg_t src, dst;
  std::uint8_t target_hint;
  std::uint64_t notify_data;
};

struct urma_jfs_wr_t {
  urma_opcode_t opcode;
  urma_jfs_wr_flag_t flag;
  urma_target_jetty_t* tjetty;
  std::uint64_t user_ctx;
  union {
    urma_rw_wr_t rw;
    urma_send_wr_t send;
  };
  urma_jfs_wr_t* next;
};

struct urma_jfr_wr_t {
  urma_sg_t src;
  std::uint64_t user_ctx;
  urma_jfr_wr_t* next;
};

struct urma_cr_t {
  urma_cr_status_t status;
  std::uint64_t user_ctx;
  urma_cr_opcode_t opcode;
  urma_cr_flag_t flag;
  std::uint32_t completion_len, local_id;
  urma_jetty_id_t remote_id;
  std::uint64_t imm_data;
  std::uint32_t tpn;
  std::uintptr_t user_data;
};

struct urma_async_event_t {
  const urma_context_t* urma_ctx;
  union {
    urma_jfc_t* jfc;
    urma_jfr_t* jfr;
    urma_jetty_t* jetty;
    std::uint32_t port_id, eid_idx;
  } element;
  urma_async_event_type_t event_type;
  void* priv;
};

struct urma_user_ctl_in_t {
  std::uint64_t addr;
  std::uint32_t len, opcode;
};

struct urma_user_ctl_out_t {
  std::uint64_t addr;
  std::uint32_t len, reserved;
};

extern "C" {

urma_status_t urma_init(urma_init_attr_t* attributes);
urma_status_t urma_uninit();
urma_device_t** urma_get_device_list(int* count);
void urma_free_device_list(urma_device_t** list);
urma_device_t* urma_get_device_by_name(char* name);
urma_status_t urma_query_device(urma_device_t* device, urma_device_attr_t* attributes);
urma_eid_info_t* urma_get_eid_list(urma_device_t* device, std::uint32_t* count);
void urma_free_eid_list(urma_eid_info_t* list);
void urma_u32_to_eid(std::uint32_t ipv4, urma_eid_t* eid);
int urma_str_to_eid(const char* text, urma_eid_t* eid);
urma_context_t* urma_create_context(urma_device_t* device, std::uint32_t eid_index);
urma_status_t urma_delete_context(urma_context_t* context);
urma_status_t urma_user_ctl(urma_context_t* context, urma_user_ctl_in_t* in, urma_user_ctl_out_t* out);
urma_status_t urma_get_async_event(urma_context_t* context, urma_async_event_t* event);
void urma_ack_async_event(urma_async_event_t* event);

urma_jfce_t* urma_create_jfce(urma_context_t* context);
urma_status_t urma_delete_jfce(urma_jfce_t* jfce);
int urma_wait_jfc(urma_jfce_t* jfce, std::uint32_t most, int milliseconds, urma_jfc_t** jfcs);
urma_jfc_t* urma_create_jfc(urma_context_t* context, urma_jfc_cfg_t* wanted);
urma_status_t urma_delete_jfc(urma_jfc_t* jfc);
int urma_poll_jfc(urma_jfc_t* jfc, int most, urma_cr_t* records);
urma_status_t urma_rearm_jfc(urma_jfc_t* jfc, bool solicited_only);
void urma_ack_jfc(urma_jfc_t** jfcs, std::uint32_t* events, std::uint32_t count);

urma_jfr_t* urma_create_jfr(urma_context_t* context, urma_jfr_cfg_t* wanted);
urma_status_t urma_modify_jfr(urma_jfr_t* jfr, urma_jfr_attr_t* change);
urma_status_t urma_delete_jfr(urma_jfr_t* jfr);
urma_status_t urma_post_jfr_wr(urma_jfr_t* jfr, urma_jfr_wr_t* request, urma_jfr_wr_t** refused);

urma_jetty_t* urma_create_jetty(urma_context_t* context, urma_jetty_cfg_t* wanted);
urma_status_t urma_modify_jetty(urma_jetty_t* jetty, urma_jetty_attr_t* change);
int urma_flush_jetty(urma_jetty_t* jetty, int most, urma_cr_t* records);
urma_status_t urma_delete_jetty(urma_jetty_t* jetty);
urma_status_t urma_post_jetty_send_wr(urma_jetty_t* jetty, urma_jfs_wr_t* request, urma_jfs_wr_t** refused);
urma_status_t urma_post_jetty_recv_wr(urma_jetty_t* jetty, urma_jfr_wr_t* request, urma_jfr_wr_t** refused);
urma_target_jetty_t* urma_import_jetty(urma_context_t* context, urma_rjetty_t* peer, urma_token_t* token);
urma_status_t urma_unimport_jetty(urma_target_jetty_t* target);
urma_status_t urma_bind_jetty(urma_jetty_t* jetty, urma_target_jetty_t* target);
urma_status_t urma_unbind_jetty(urma_jetty_t* jetty);

urma_target_seg_t* urma_register_seg(urma_context_t* context, urma_seg_cfg_t* wanted);
urma_status_t urma_unregister_seg(urma_target_seg_t* segment);
urma_target_seg_t* urma_import_seg(urma_context_t* context, urma_seg_t* remote, urma_token_t* token,
                                   std::uint64_t address, urma_import_seg_flag_t flags);
urma_status_t urma_unimport_seg(urma_target_seg_t* segment);

}  // extern "C"
