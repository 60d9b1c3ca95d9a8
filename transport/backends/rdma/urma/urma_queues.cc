#include "transport/backends/rdma/urma/urma_queues.h"

#include <bit>

#include "runtime/random.h"

namespace cqpoll::detail {
namespace {

using nic::WorkId;

urma_jfc_t* create_jfc(const UrmaContext& context, const Jfce& jfce, std::size_t size) {
  // The JFC is not made lock-free, because another thread deletes jetties, and a delete goes through the JFC's records.
  urma_jfc_cfg_t attributes{.depth = static_cast<std::uint32_t>(size), .jfce = jfce.get()};
  return context.errors().made_by(
      "urma_create_jfc", [&] { return urma_create_jfc(context.get(), &attributes); }, size * 64);
}

}  // namespace

Jfce::Jfce(const UrmaContext& context)
    : jfce_(context.errors().made_by("urma_create_jfce", [&] { return urma_create_jfce(context.get()); })) {}

Jfc::Jfc(const UrmaContext& context, const Jfce& jfce, std::size_t size)
    : jfc_(create_jfc(context, jfce, size)), reader_(get()) {}

// A marker's user_ctx is garbage, so each record's status is tested first.
//
// A marker shows only that a jetty's sends have been flushed. Deleting the jetty would drop its receive records that
// are still in the JFC, and their buffers would be lost. So a marker is not reported until those records have been
// polled.
int Jfc::poll(std::span<nic::Completion> completions) noexcept {
  constexpr std::uint32_t kNoJetty = ~0U;
  nic::Completion* next = completions.data();
  while (next == completions.data()) {
    if (!markers_.empty() && markers_.front().due <= records_polled_) [[unlikely]] {
      return take_markers(completions, records_polled_);
    }
    const std::span<const urma_cr_t> records = reader_.poll(completions.size());
    if (records.empty()) {
      if (reader_.is_broken()) return -1;
      if (markers_.empty()) return 0;
      return take_markers(completions, ~std::uint64_t{0});  // the JFC is empty, so every marker is due
    }
    records_polled_ += records.size();
    for (const urma_cr_t& record : records) {
      if (record.status == URMA_CR_WR_FLUSH_ERR_DONE) [[unlikely]] {
        // If the marker is lost for want of memory, the jetty's drain times out.
        unless_out_of_memory([&] { markers_.push_back({record.local_id, records_polled_ + jfc_->jfc_cfg.depth}); });
      } else if (record.status != URMA_CR_WR_SUSPEND_DONE) {
        // A peer may send to the JFR itself. The record then has the JFR's id, which must not be taken for a jetty's
        // id.
        const std::uint32_t jetty = record.flag.bs.jetty != 0 ? record.local_id : kNoJetty;
        *next++ = {.id = std::bit_cast<WorkId>(record.user_ctx),
                   .status = static_cast<int>(record.status),
                   .length = record.completion_len,
                   .qp_number = jetty};
      }
    }
  }
  return static_cast<int>(next - completions.data());
}

int Jfc::take_markers(std::span<nic::Completion> completions, std::uint64_t polled) {
  std::size_t count = 0;
  while (count < completions.size() && !markers_.empty() && markers_.front().due <= polled) {
    completions[count] = {.id = {0, WorkId::Kind::device_marker, 0}, .qp_number = markers_.front().jetty};
    ++count;
    markers_.pop_front();
  }
  return static_cast<int>(count);
}

Jfc::Arming Jfc::arm() noexcept {
  if (reader_.arm()) return Arming::armed;
  return reader_.is_broken() ? Arming::broken : Arming::poll_first;
}

Jfr::Jfr(const UrmaContext& context, urma_transport_mode_t mode, std::size_t depth)
    : errors_(context.errors()), token_(static_cast<std::uint32_t>(random_bits())) {
  constexpr std::uint8_t kUsualRnrTimer = 12;
  urma_jfr_cfg_t attributes{.depth = static_cast<std::uint32_t>(depth),
                            .trans_mode = mode,
                            .max_sge = 1,
                            .min_rnr_timer = kUsualRnrTimer,
                            .jfc = context.idle_jfc(),
                            .token_value = {token_}};
  attributes.flag.bs.token_policy = URMA_TOKEN_PLAIN_TEXT;
  jfr_.reset(errors_.made_by("urma_create_jfr", [&] { return urma_create_jfr(context.get(), &attributes); }));
}

bool Jfr::post(const nic::Receive& receive, Error& failure) noexcept {
  urma_sge_t sge = urma_sge_of(receive.data, receive.length, receive.key);
  urma_jfr_wr_t request{{&sge, 1}, std::bit_cast<std::uint64_t>(receive.id), nullptr};
  urma_jfr_wr_t* bad_request = nullptr;
  const urma_status_t status = urma_post_jfr_wr(get(), &request, &bad_request);
  if (status != URMA_SUCCESS) failure = make_error([&] { return errors_.of_call("urma_post_jfr_wr", status); });
  return status == URMA_SUCCESS;
}

}  // namespace cqpoll::detail
