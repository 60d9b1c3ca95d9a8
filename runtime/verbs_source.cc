#include "cqpoll/verbs_source.h"

#include <algorithm>
#include <array>

#include "runtime/failure_latch.h"
#include "runtime/process.h"
#include "runtime/verbs_channel.h"

namespace cqpoll {
namespace {

class VerbsSource final : public Source {
 public:
  VerbsSource(ibv_cq* cq, std::function<void(std::span<const ibv_wc>)> on_completions,
              std::function<void(const Error&)> on_failure)
      : cq_(cq), on_completions_(std::move(on_completions)), latch_(std::move(on_failure)) {}

  std::size_t drain(std::size_t budget) noexcept override {
    if (latch_.has_failed()) return 0;
    const int count = ibv_poll_cq(cq_, static_cast<int>(std::min(budget, batch_.size())), batch_.data());
    if (count < 0) latch_.fail("ibv_poll_cq");
    if (count <= 0) return 0;
    on_completions_({batch_.data(), static_cast<std::size_t>(count)});
    return static_cast<std::size_t>(count);
  }

  int descriptor() const noexcept override { return cq_->channel != nullptr ? cq_->channel->fd : -1; }

  bool arm() noexcept override {
    if (!latch_.has_failed() && ibv_req_notify_cq(cq_, 0) != 0) latch_.fail("ibv_req_notify_cq");
    return true;
  }

  void consume_events() noexcept override {
    if (!detail::consume_channel_events(cq_->channel)) latch_.fail("ibv_get_cq_event");
  }

 private:
  ibv_cq* const cq_;
  const std::function<void(std::span<const ibv_wc>)> on_completions_;
  detail::FailureLatch latch_;
  std::array<ibv_wc, 128> batch_{};
};

}  // namespace

std::shared_ptr<Source> make_verbs_source(ibv_cq* cq, std::function<void(std::span<const ibv_wc>)> on_completions,
                                          std::function<void(const Error&)> on_failure) {
  if (cq == nullptr || !on_completions) throw Error(Errc::invalid_option, "a verbs source needs a queue and a handler");
  detail::register_exit_handler_for(cq->context->device);
  if (cq->channel != nullptr) detail::make_nonblocking(cq->channel->fd);
  return std::make_shared<VerbsSource>(cq, std::move(on_completions), std::move(on_failure));
}

}  // namespace cqpoll
