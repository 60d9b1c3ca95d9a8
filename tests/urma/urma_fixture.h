#pragma once

#include <urma_api.h>

#include <array>
#include <functional>
#include <vector>

#include "tests/support/on_mock.h"
#include "tests/support/paged_text.h"

// Plain URMA on a strict fabric of the test's own.
namespace cqpoll::test {

inline constexpr std::uint32_t kToken = 0x1234'5678;
inline constexpr std::uint32_t kDepth = 40;

inline urma_device_t* urma_device(int index = 0) {
  urma_init(nullptr);
  int count = 0;
  urma_device_t** list = urma_get_device_list(&count);
  urma_device_t* device = index < count ? list[index] : nullptr;
  urma_free_device_list(list);
  return device;
}

struct SideOptions {
  urma_transport_mode_t mode = URMA_TM_RC;
  bool suspends = false;
  int device = 0;
  std::uint8_t rnr_retry = 7;
  std::uint32_t jfc_depth = 2 * kDepth + 1;
};

// A context with one of everything.
struct Side {
  explicit Side(const SideOptions& chosen = {}) : options(chosen) {
    urma_device_attr_t attributes{};
    urma_query_device(context->dev, &attributes);
    while (attributes.dev_cap.priority_info[priority].tp_type.value == 0) ++priority;
    path = attributes.dev_cap.priority_info[priority].tp_type.bs.rtp != 0 ? URMA_RTP : URMA_CTP;
    urma_jfc_cfg_t completions{.depth = options.jfc_depth, .jfce = jfce};
    jfc = urma_create_jfc(context, &completions);
    urma_jfr_cfg_t receives = jfr_wishes();
    jfr = urma_create_jfr(context, &receives);
    urma_jetty_cfg_t wanted = jetty_wishes();
    jetty = urma_create_jetty(context, &wanted);
  }

  Side(const Side&) = delete;

  ~Side() {
    if (jetty != nullptr) delete_jetty();
    for (urma_target_jetty_t* each : targets) urma_unimport_jetty(each);
    urma_delete_jfr(jfr);
    urma_delete_jfc(jfc);
    urma_delete_jfce(jfce);
    for (urma_target_seg_t* each : imports) urma_unimport_seg(each);
    urma_unregister_seg(segment);
    EXPECT_EQ(urma_delete_context(context), URMA_SUCCESS);
  }

  void delete_jetty() {
    if (jetty->remote_jetty != nullptr) urma_unbind_jetty(jetty);
    urma_delete_jetty(std::exchange(jetty, nullptr));
  }

  urma_jfr_cfg_t jfr_wishes() const {
    urma_jfr_cfg_t wanted{.depth = kDepth,
                          .trans_mode = options.mode,
                          .max_sge = 1,
                          .min_rnr_timer = 1,
                          .jfc = jfc,
                          .token_value = {kToken}};
    wanted.flag.bs.token_policy = URMA_TOKEN_PLAIN_TEXT;
    return wanted;
  }

  urma_jetty_cfg_t jetty_wishes() const {
    urma_jetty_cfg_t wanted{.jfs_cfg = {.depth = kDepth,
                                        .trans_mode = options.mode,
                                        .priority = priority,
                                        .max_sge = 16,
                                        .max_rsge = 1,
                                        .max_inline_data = 64,
                                        .rnr_retry = options.rnr_retry,
                                        .err_timeout = 0,
                                        .jfc = jfc}};
    wanted.flag.bs.share_jfr = 1;
    wanted.shared.jfr = jfr;
    wanted.jfs_cfg.flag.bs.error_suspend = options.suspends;
    return wanted;
  }

  urma_target_seg_t* register_memory(unsigned access, unsigned policy = URMA_TOKEN_PLAIN_TEXT) {
    urma_seg_cfg_t wanted{.va = address(), .len = memory.size(), .token_value = {kToken}};
    wanted.flag.bs.access = access & 0x3f;
    wanted.flag.bs.token_policy = policy & 7;
    return urma_register_seg(context, &wanted);
  }

  urma_rjetty_t as_peer() const {
    urma_rjetty_t peer{.jetty_id = jetty->jetty_id, .trans_mode = options.mode, .type = URMA_JETTY, .tp_type = path};
    peer.flag.bs.token_policy = URMA_TOKEN_PLAIN_TEXT;
    return peer;
  }

  // Requests go there from now on.
  void aim_at(const Side& other, urma_token_t token = {kToken}) {
    urma_rjetty_t peer = other.as_peer();
    targets.push_back(urma_import_jetty(context, &peer, &token));
    if (options.mode == URMA_TM_RC) urma_bind_jetty(jetty, targets.back());
  }

  urma_sge_t import_memory_of(const Side& other, std::uint32_t length, urma_token_t token = {kToken}) {
    return {other.address(), length,
            imports.emplace_back(urma_import_seg(context, &other.segment->seg, &token, 0, {}))};
  }

  std::uint64_t address() const { return reinterpret_cast<std::uintptr_t>(memory.data()); }

  void expect(int count, std::uint32_t length = 1024) {
    for (int i = 0; i < count; ++i) {
      urma_sge_t place{address(), length, segment};
      urma_jfr_wr_t request{{&place, 1}, 100 + static_cast<std::uint64_t>(i)};
      EXPECT_EQ(urma_post_jfr_wr(jfr, &request, &refused_receive), URMA_SUCCESS);
    }
  }

  // Ordered, and with a record.
  urma_jfs_wr_t request(std::uint64_t user_ctx, std::uint32_t length = 8) {
    urma_jfs_wr_t made{
        .opcode = URMA_OPC_SEND, .tjetty = targets.empty() ? nullptr : targets.back(), .user_ctx = user_ctx};
    made.flag.bs.complete_enable = 1;
    made.flag.bs.place_order = URMA_STRONG_ORDER;
    made.send.src = {&pieces.emplace_back(urma_sge_t{address(), length, segment}), 1};
    return made;
  }

  urma_status_t post(urma_jfs_wr_t wanted) { return urma_post_jetty_send_wr(jetty, &wanted, &refused); }

  urma_cr_t next() const {
    urma_cr_t record{.status = URMA_CR_LOC_DATA_POISON};
    EXPECT_TRUE(comes_true([&] { return urma_poll_jfc(jfc, 1, &record) != 0; }));
    return record;
  }

  bool is_quiet() const {
    urma_cr_t record{};
    return urma_poll_jfc(jfc, 1, &record) == 0;
  }

  urma_status_t fail() const {
    urma_jetty_attr_t change{.mask = JETTY_STATE, .state = URMA_JETTY_STATE_ERROR};
    return urma_modify_jetty(jetty, &change);
  }

  const SideOptions options;
  const PagedText memory{std::string(80'000, '\0')};
  urma_context_t* const context = urma_create_context(urma_device(options.device), 2);
  urma_target_seg_t* const segment = register_memory(URMA_ACCESS_READ | URMA_ACCESS_WRITE);
  urma_jfce_t* const jfce = urma_create_jfce(context);
  urma_jfc_t* jfc = nullptr;
  urma_jfr_t* jfr = nullptr;
  urma_jetty_t* jetty = nullptr;
  std::uint8_t priority = 0;
  urma_tp_type_t path = URMA_RTP;
  std::vector<urma_target_jetty_t*> targets;
  std::vector<urma_target_seg_t*> imports;
  std::deque<urma_sge_t> pieces;
  urma_jfs_wr_t* refused = nullptr;
  urma_jfr_wr_t* refused_receive = nullptr;
};

struct Connected {
  explicit Connected(const SideOptions& options = {}) : near(options), far(options) {
    near.aim_at(far);
    if (options.mode == URMA_TM_RC) far.aim_at(near);
  }

  Side near;
  Side far;
};

class OnUrma : public OnMock {
 protected:
  using OnMock::OnMock;

  // Whether strict mode has said exactly one thing since the last time, with those words in it.
  testing::AssertionResult was_told(std::string_view words) {
    const std::vector<std::string> said = fabric.take_misuses();
    return testing::AssertionResult(said.size() == 1 && said[0].find(words) != std::string::npos)
           << testing::PrintToString(said);
  }
};

// For a test that needs a fabric of another kind.
struct UrmaFabric final : OnUrma {
  explicit UrmaFabric(const mock::FabricOptions& options) : OnUrma(options) {}
  void TestBody() override {}
  using OnUrma::fabric;
  using OnUrma::was_told;
};

}  // namespace cqpoll::test
