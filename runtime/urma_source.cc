#include "cqpoll/urma_source.h"

#include "runtime/failure_latch.h"
#include "runtime/process.h"
#include "runtime/urma_jfc.h"

namespace cqpoll {
namespace {

class UrmaSource final : public Source {
 public:
  UrmaSource(urma_jfc_t* jfc, std::function<void(std::span<const urma_cr_t>)> on_records,
             std::function<void(const Error&)> on_failure)
      : reader_(jfc), jfce_(jfc->jfc_cfg.jfce), on_records_(std::move(on_records)), latch_(std::move(on_failure)) {}

  std::size_t drain(std::size_t budget) noexcept override {
    if (latch_.has_failed()) return 0;
    const std::span<const urma_cr_t> records = reader_.poll(budget);
    if (reader_.is_broken()) latch_.fail("urma_poll_jfc");
    if (!records.empty()) on_records_(records);
    return records.size();
  }

  int descriptor() const noexcept override { return jfce_ != nullptr ? jfce_->fd : -1; }

  bool arm() noexcept override {
    if (latch_.has_failed() || reader_.arm()) return true;
    if (reader_.is_broken()) latch_.fail("urma_rearm_jfc");
    return false;
  }

  void consume_events() noexcept override {
    if (!detail::consume_jfce_events(jfce_)) latch_.fail("urma_wait_jfc");
  }

 private:
  detail::JfcReader reader_;
  urma_jfce_t* const jfce_;
  const std::function<void(std::span<const urma_cr_t>)> on_records_;
  detail::FailureLatch latch_;
};

}  // namespace

std::shared_ptr<Source> make_urma_source(urma_jfc_t* jfc, std::function<void(std::span<const urma_cr_t>)> on_records,
                                         std::function<void(const Error&)> on_failure) {
  if (jfc == nullptr || !on_records) throw Error(Errc::invalid_option, "a URMA source needs a JFC and a handler");
  detail::register_exit_handler_for(jfc->urma_ctx->dev);
  return std::make_shared<UrmaSource>(jfc, std::move(on_records), std::move(on_failure));
}

}  // namespace cqpoll
