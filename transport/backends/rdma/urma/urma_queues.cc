#include "transport/backends/rdma/urma/urma_queues.h"

#include <bit>

#include "runtime/random.h"

namespace cqpoll::detail {
namespace {

using nic::WorkId;

urma_jfc_t* create_jfc(const UrmaContext& context, const Jfce& jfce, std::size_t size) {
  // It keeps its lock, as deleting a jetty, which another thread does, goes through the JFC's records.
  urma_jfc_cfg_t wanted{.depth = static_cast<std::uint32_t>(size), .jfce = jfce.get()};
  return context.errors().made_by(
      "urma_create_jfc", [&] { return urma_create_jfc(context.get(), &wanted); }, size * 64);
}

}  // namespace

Jfce::Jfce(const UrmaContext& context)
    : jfce_(context.errors().made_by("urma_create_jfce", [&] { return urma_create_jfce(context.get()); })) {}

Jfc::Jfc(const UrmaContext& context, const Jfce& jfce, std::size_t size)
    : jfc_(create_jfc(context, jfce, size)), reader_(get()) {}

// A marker's user_ctx is garbage, so the status is looked at first. The end of a flush covers sends only, and deleting
// a jetty drops its unread receives, whose buffers would be lost. So it is held back until those have been polled.
int Jfc::poll(std::span<nic::Completion> completions) noexcept {
  constexpr std::uint32_t kNoJetty = ~0U;
  nic::Completion* next = completions.data();
  while (next == completions.data()) {
    if (!markers_.empty() && markers_.front().due <= records_polled_) [[unlikely]] {
      return take_markers(completions, records_polled_);
    }
    const std::span<const urma_cr_t> records = reader_.poll(completions.size());
    if (records.empty())
      return reader_.is_broken() ? -1 : markers_.empty() ? 0 : take_markers(completions, ~std::uint64_t{0});
    records_polled_ += records.size();
    for (const urma_cr_t& record : records) {
      if (record.status == URMA_CR_WR_FLUSH_ERR_DONE) [[unlikely]] {
        markers_.push_back({record.local_id, records_polled_ + jfc_->jfc_cfg.depth});
      } else if (record.status != URMA_CR_WR_SUSPEND_DONE) {
        // A peer may send to the JFR itself, whose id says nothing of any jetty.
        const std::uint32_t jetty = record.flag.bs.jetty != 0 ? record.local_id : kNoJetty;
        *next++ = {std::bit_cast<WorkId>(record.user_ctx), jetty, record.completion_len,
                   static_cast<int>(record.status)};
      }
    }
  }
  return static_cast<int>(next - completions.data());
}

int Jfc::take_markers(std::span<nic::Completion> completions, std::uint64_t now) {
  std::size_t count = 0;
  for (; count < completions.size() && !markers_.empty() && markers_.front().due <= now; markers_.pop_front()) {
    completions[count++] = {{0, WorkId::Kind::device_marker, 0}, markers_.front().jetty, 0, 0};
  }
  return static_cast<int>(count);
}

Jfc::Arming Jfc::arm() noexcept {
  return reader_.arm() ? Arming::armed : reader_.is_broken() ? Arming::broken : Arming::poll_first;
}

Jfr::Jfr(const UrmaContext& context, std::size_t depth)
    : errors_(context.errors()), token_(static_cast<std::uint32_t>(random_bits())) {
  constexpr std::uint8_t kUsualRnrTimer = 12;
  urma_jfr_cfg_t wanted{.depth = static_cast<std::uint32_t>(depth),
                        .trans_mode = context.mode(),
                        .max_sge = 1,
                        .min_rnr_timer = kUsualRnrTimer,
                        .jfc = context.idle_jfc(),
                        .token_value = {token_}};
  wanted.flag.bs.token_policy = URMA_TOKEN_PLAIN_TEXT;
  jfr_.reset(errors_.made_by("urma_create_jfr", [&] { return urma_create_jfr(context.get(), &wanted); }));
}

std::size_t Jfr::post(std::span<const nic::Receive> receives, Error& failure) noexcept {
  // NOLINTBEGIN(cppcoreguidelines-pro-type-member-init): filled as far as they are used
  std::array<urma_jfr_wr_t, kMaxBatch> requests;
  std::array<urma_sge_t, kMaxBatch> pieces;
  // NOLINTEND(cppcoreguidelines-pro-type-member-init)
  for (std::size_t i = 0; i < receives.size(); ++i) {
    pieces[i] = piece_of(receives[i].data, receives[i].length, receives[i].key);
    requests[i] = {{&pieces[i], 1},
                   std::bit_cast<std::uint64_t>(receives[i].id),
                   i + 1 < receives.size() ? &requests[i + 1] : nullptr};
  }
  urma_jfr_wr_t* refused = requests.data();
  const urma_status_t status = urma_post_jfr_wr(get(), requests.data(), &refused);
  if (status == URMA_SUCCESS) return receives.size();
  failure = errors_.of_call("urma_post_jfr_wr", status);
  return static_cast<std::size_t>(refused - requests.data());
}

}  // namespace cqpoll::detail
