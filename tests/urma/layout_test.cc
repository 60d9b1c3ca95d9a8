// The layouts and numbers of UMDK 26.06. It compiles against UMDK's header and against the mock's.
#include <gtest/gtest.h>
#include <urma_api.h>
#include <urma_ubagg.h>

#include <array>
#include <cstddef>

namespace {

constexpr std::size_t kLongerMutex = sizeof(pthread_mutex_t) - 40;  // than on x86-64

template <class Field>
constexpr std::size_t kSizeOf = sizeof(std::array<Field, 1>);

#define SIZE(name, size) EXPECT_EQ(sizeof(urma_##name##_t), size)
#define AT(name, field, offset, size) \
  EXPECT_EQ(std::pair(offsetof(urma_##name##_t, field), kSizeOf<decltype(urma_##name##_t::field)>), Place(offset, size))
#define BITS(type, field, first, width)             \
  EXPECT_EQ(([] {                                   \
              type flags{};                         \
              flags.bs.field = (1U << (width)) - 1; \
              return flags.value;                   \
            }()),                                   \
            ((1U << (width)) - 1) << (first))

using Place = std::pair<std::size_t, std::size_t>;

// clang-format off
TEST(UrmaLayout, Structures) {
  SIZE(eid, 16); AT(eid, raw, 0, 16);
  SIZE(user_ctl_in, 16); AT(user_ctl_in, addr, 0, 8); AT(user_ctl_in, len, 8, 4); AT(user_ctl_in, opcode, 12, 4);
  SIZE(user_ctl_out, 16);
  EXPECT_EQ(sizeof(bondp_set_bonding_mode_in_t), 8U);
  EXPECT_EQ(offsetof(bondp_set_bonding_mode_in_t, bonding_level), 4U);
  EXPECT_EQ(BONDP_USER_CTL_SET_BONDING_MODE + 10 * BONDP_BONDING_MODE_STANDALONE + 100 * BONDP_BONDING_LEVEL_IODIE, 7U);
  SIZE(token, 4); AT(token, token, 0, 4);
  SIZE(eid_info, 24); AT(eid_info, eid, 0, 16); AT(eid_info, eid_index, 16, 4);
  SIZE(jetty_id, 24); AT(jetty_id, eid, 0, 16); AT(jetty_id, uasid, 16, 4); AT(jetty_id, id, 20, 4);
  SIZE(device_attr, 496); AT(device_attr, dev_cap, 16, 304); AT(device_attr, port_cnt, 320, 1);
  AT(device_attr, port_attr, 324, 160);
  SIZE(port_attr, 20); AT(port_attr, state, 4, 4);
  SIZE(device_cap, 304); AT(device_cap, max_jfc_depth, 28, 4); AT(device_cap, max_jfs_depth, 32, 4);
  AT(device_cap, max_jfr_depth, 36, 4); AT(device_cap, max_jfs_inline_len, 40, 4); AT(device_cap, max_jfs_sge, 44, 4);
  AT(device_cap, max_jfs_rsge, 48, 4); AT(device_cap, max_jfr_sge, 52, 4); AT(device_cap, max_msg_size, 56, 8);
  AT(device_cap, max_read_size, 64, 4); AT(device_cap, max_write_size, 68, 4); AT(device_cap, trans_mode, 104, 2);
  AT(device_cap, ceq_cnt, 112, 4); AT(device_cap, priority_info, 172, 128);
  SIZE(jfc_cfg, 32); AT(jfc_cfg, depth, 0, 4); AT(jfc_cfg, flag, 4, 4); AT(jfc_cfg, ceqn, 8, 4);
  AT(jfc_cfg, jfce, 16, 8); AT(jfc_cfg, user_ctx, 24, 8);
  SIZE(jfs_cfg, 40); AT(jfs_cfg, depth, 0, 4); AT(jfs_cfg, flag, 4, 4); AT(jfs_cfg, trans_mode, 8, 4);
  AT(jfs_cfg, priority, 12, 1); AT(jfs_cfg, max_sge, 13, 1); AT(jfs_cfg, max_rsge, 14, 1);
  AT(jfs_cfg, max_inline_data, 16, 4); AT(jfs_cfg, rnr_retry, 20, 1); AT(jfs_cfg, err_timeout, 21, 1);
  AT(jfs_cfg, jfc, 24, 8); AT(jfs_cfg, user_ctx, 32, 8);
  SIZE(jfr_cfg, 48); AT(jfr_cfg, id, 0, 4); AT(jfr_cfg, depth, 4, 4); AT(jfr_cfg, flag, 8, 4);
  AT(jfr_cfg, trans_mode, 12, 4); AT(jfr_cfg, max_sge, 16, 1); AT(jfr_cfg, min_rnr_timer, 17, 1);
  AT(jfr_cfg, jfc, 24, 8); AT(jfr_cfg, token_value, 32, 4); AT(jfr_cfg, user_ctx, 40, 8);
  SIZE(jetty_cfg, 80); AT(jetty_cfg, id, 0, 4); AT(jetty_cfg, flag, 4, 4); AT(jetty_cfg, jfs_cfg, 8, 40);
  AT(jetty_cfg, shared.jfr, 48, 8); AT(jetty_cfg, shared.jfc, 56, 8); AT(jetty_cfg, jetty_grp, 64, 8);
  AT(jetty_cfg, user_ctx, 72, 8);
  SIZE(jetty_attr, 12); AT(jetty_attr, mask, 0, 4); AT(jetty_attr, rx_threshold, 4, 4); AT(jetty_attr, state, 8, 4);
  SIZE(jfr_attr, 12); AT(jfr_attr, mask, 0, 4); AT(jfr_attr, rx_threshold, 4, 4); AT(jfr_attr, state, 8, 4);
  SIZE(rjetty, 48); AT(rjetty, jetty_id, 0, 24); AT(rjetty, trans_mode, 24, 4); AT(rjetty, policy, 28, 4);
  AT(rjetty, type, 32, 4); AT(rjetty, flag, 36, 4); AT(rjetty, tp_type, 40, 4);
  SIZE(seg_cfg, 48); AT(seg_cfg, va, 0, 8); AT(seg_cfg, len, 8, 8); AT(seg_cfg, token_id, 16, 8);
  AT(seg_cfg, token_value, 24, 4); AT(seg_cfg, flag, 28, 4); AT(seg_cfg, user_ctx, 32, 8); AT(seg_cfg, iova, 40, 8);
  SIZE(ubva, 28); AT(ubva, eid, 0, 16); AT(ubva, uasid, 16, 4); AT(ubva, va, 20, 8);
  SIZE(seg, 48); AT(seg, ubva, 0, 28); AT(seg, len, 32, 8); AT(seg, attr, 40, 4); AT(seg, token_id, 44, 4);
  SIZE(sge, 32); AT(sge, addr, 0, 8); AT(sge, len, 8, 4); AT(sge, tseg, 16, 8); AT(sge, user_tseg, 24, 8);
  SIZE(sg, 16); AT(sg, sge, 0, 8); AT(sg, num_sge, 8, 4);
  SIZE(send_wr, 40); AT(send_wr, src, 0, 16); AT(send_wr, target_hint, 16, 1); AT(send_wr, imm_data, 24, 8);
  AT(send_wr, tseg, 32, 8);
  SIZE(rw_wr, 48); AT(rw_wr, src, 0, 16); AT(rw_wr, dst, 16, 16); AT(rw_wr, target_hint, 32, 1);
  AT(rw_wr, notify_data, 40, 8);
  SIZE(jfs_wr, 80); AT(jfs_wr, opcode, 0, 4); AT(jfs_wr, flag, 4, 4); AT(jfs_wr, tjetty, 8, 8);
  AT(jfs_wr, user_ctx, 16, 8); AT(jfs_wr, rw, 24, 48); AT(jfs_wr, send, 24, 40); AT(jfs_wr, next, 72, 8);
  SIZE(jfr_wr, 32); AT(jfr_wr, src, 0, 16); AT(jfr_wr, user_ctx, 16, 8); AT(jfr_wr, next, 24, 8);
  SIZE(cr, 80); AT(cr, status, 0, 4); AT(cr, user_ctx, 8, 8); AT(cr, opcode, 16, 4); AT(cr, flag, 20, 1);
  AT(cr, completion_len, 24, 4); AT(cr, local_id, 28, 4); AT(cr, remote_id, 32, 24); AT(cr, imm_data, 56, 8);
  AT(cr, tpn, 64, 4); AT(cr, user_data, 72, 8);
  SIZE(async_event, 32); AT(async_event, urma_ctx, 0, 8); AT(async_event, element, 8, 8);
  AT(async_event, event_type, 16, 4); AT(async_event, priv, 24, 8);
  // The library makes these, so their sizes are not ours to rely on.
  AT(device, name, 0, 64); AT(device, path, 64, 4096); AT(device, type, 4160, 4);
  AT(context, dev, 0, 8); AT(context, async_fd, 20, 4); AT(context, eid, 64 + kLongerMutex, 16);
  AT(context, eid_index, 80 + kLongerMutex, 4); AT(context, uasid, 84 + kLongerMutex, 4);
  AT(jfce, fd, 8, 4);
  AT(target_seg, seg, 0, 48);
  AT(jfc, jfc_id, 8, 24); AT(jfc, jfc_cfg, 32, 32);
  AT(jfr, jfr_id, 8, 24); AT(jfr, jfr_cfg, 32, 48);
  AT(jetty, jetty_id, 8, 24); AT(jetty, remote_jetty, 32, 8); AT(jetty, jetty_cfg, 40, 80);
}

TEST(UrmaLayout, Flags) {
  BITS(urma_jfs_wr_flag_t, place_order, 0, 2); BITS(urma_jfs_wr_flag_t, comp_order, 2, 1);
  BITS(urma_jfs_wr_flag_t, fence, 3, 1); BITS(urma_jfs_wr_flag_t, solicited_enable, 4, 1);
  BITS(urma_jfs_wr_flag_t, complete_enable, 5, 1); BITS(urma_jfs_wr_flag_t, inline_flag, 6, 1);
  BITS(urma_cr_flag_t, s_r, 0, 1); BITS(urma_cr_flag_t, jetty, 1, 1);
  BITS(urma_jetty_flag_t, share_jfr, 0, 1);
  BITS(urma_jfc_flag_t, lock_free, 0, 1);
  BITS(urma_jfs_flag_t, lock_free, 0, 1); BITS(urma_jfs_flag_t, error_suspend, 1, 1);
  BITS(urma_jfs_flag_t, order_type, 3, 8);
  BITS(urma_jfr_flag_t, token_policy, 0, 3); BITS(urma_jfr_flag_t, lock_free, 4, 1);
  BITS(urma_jfr_flag_t, order_type, 5, 8);
  BITS(urma_reg_seg_flag_t, token_policy, 0, 3); BITS(urma_reg_seg_flag_t, cacheable, 3, 1);
  BITS(urma_reg_seg_flag_t, access, 5, 6); BITS(urma_reg_seg_flag_t, token_id_valid, 13, 1);
  BITS(urma_seg_attr_t, token_policy, 0, 3); BITS(urma_seg_attr_t, access, 5, 6);
  BITS(urma_import_seg_flag_t, cacheable, 0, 1); BITS(urma_import_seg_flag_t, access, 1, 6);
  BITS(urma_import_seg_flag_t, mapping, 7, 1);
  BITS(urma_import_jetty_flag_t, token_policy, 0, 3); BITS(urma_import_jetty_flag_t, order_type, 3, 8);
  BITS(decltype(urma_sl_info::tp_type), rtp, 0, 1); BITS(decltype(urma_sl_info::tp_type), ctp, 1, 1);
  BITS(decltype(urma_sl_info::tp_type), utp, 2, 1);
}

TEST(UrmaLayout, Constants) {
  const std::pair<int, int> constants[] = {
      {URMA_OPC_WRITE, 0}, {URMA_OPC_WRITE_IMM, 1}, {URMA_OPC_READ, 16}, {URMA_OPC_CAS, 32}, {URMA_OPC_FADD, 34},
      {URMA_OPC_SEND, 64}, {URMA_OPC_SEND_IMM, 65}, {URMA_CR_OPC_SEND, 0}, {URMA_CR_OPC_SEND_WITH_IMM, 1},
      {URMA_CR_OPC_SEND_WITH_INV, 2}, {URMA_CR_OPC_WRITE_WITH_IMM, 3}, {URMA_CR_SUCCESS, 0},
      {URMA_CR_UNSUPPORTED_OPCODE_ERR, 1}, {URMA_CR_LOC_LEN_ERR, 2}, {URMA_CR_LOC_OPERATION_ERR, 3},
      {URMA_CR_LOC_ACCESS_ERR, 4}, {URMA_CR_REM_RESP_LEN_ERR, 5}, {URMA_CR_REM_UNSUPPORTED_REQ_ERR, 6},
      {URMA_CR_REM_OPERATION_ERR, 7}, {URMA_CR_REM_ACCESS_ABORT_ERR, 8}, {URMA_CR_ACK_TIMEOUT_ERR, 9},
      {URMA_CR_RNR_RETRY_CNT_EXC_ERR, 10}, {URMA_CR_WR_FLUSH_ERR, 11}, {URMA_CR_WR_SUSPEND_DONE, 12},
      {URMA_CR_WR_FLUSH_ERR_DONE, 13}, {URMA_CR_WR_UNHANDLED, 14}, {URMA_CR_LOC_DATA_POISON, 15},
      {URMA_CR_REM_DATA_POISON, 16}, {URMA_EVENT_JFC_ERR, 0}, {URMA_EVENT_JFS_ERR, 1}, {URMA_EVENT_JFR_ERR, 2},
      {URMA_EVENT_JFR_LIMIT, 3}, {URMA_EVENT_JETTY_ERR, 4}, {URMA_EVENT_JETTY_LIMIT, 5},
      {URMA_EVENT_JETTY_GRP_ERR, 6}, {URMA_EVENT_PORT_ACTIVE, 7}, {URMA_EVENT_PORT_DOWN, 8},
      {URMA_EVENT_DEV_FATAL, 9}, {URMA_EVENT_EID_CHANGE, 10}, {URMA_EVENT_ELR_ERR, 11}, {URMA_EVENT_ELR_DONE, 12},
      {URMA_TM_RM, 1}, {URMA_TM_RC, 2}, {URMA_TM_UM, 4}, {URMA_RTP, 0}, {URMA_CTP, 1}, {URMA_UTP, 2}, {URMA_JFR, 0},
      {URMA_JETTY, 1}, {URMA_NO_ORDER, 0}, {URMA_RELAX_ORDER, 1}, {URMA_STRONG_ORDER, 2}, {URMA_DEF_ORDER, 0},
      {URMA_OT, 1}, {URMA_OI, 2}, {URMA_OL, 3}, {URMA_NO, 4}, {URMA_TRANSPORT_UB, 0}, {URMA_PORT_ACTIVE, 4},
      {URMA_JETTY_STATE_RESET, 0}, {URMA_JETTY_STATE_READY, 1}, {URMA_JETTY_STATE_SUSPENDED, 2},
      {URMA_JETTY_STATE_ERROR, 3}, {URMA_JFR_STATE_ERROR, 2}, {JETTY_STATE, 2}, {JFR_STATE, 2},
      {URMA_ACCESS_LOCAL_ONLY, 1}, {URMA_ACCESS_READ, 2}, {URMA_ACCESS_WRITE, 4}, {URMA_ACCESS_ATOMIC, 8},
      {URMA_TOKEN_NONE, 0}, {URMA_TOKEN_PLAIN_TEXT, 1}, {URMA_SUCCESS, 0}, {URMA_FAIL, 4096},};
  for (const auto& each : constants) EXPECT_EQ(each.first, each.second) << "at " << &each - constants;
}
// clang-format on

}  // namespace
