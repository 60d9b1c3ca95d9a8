#pragma once

#include <infiniband/verbs.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "mock_verbs/engine/completion_queue.h"
#include "mock_verbs/engine/requester.h"
#include "mock_verbs/engine/send_audit.h"
#include "mock_verbs/fabric/mischief.h"

namespace cqpoll::mock {

// Admits work requests, executes them in order, retries them and writes their completions. A request that finishes at
// once, as most do, is never copied. The queue pair's lock guards all but retire().
class SendQueue {
 public:
  SendQueue(Context& context, std::uint32_t pd, ibv_qp_type type, CompletionQueue& completions,
            const ibv_qp_cap& capacity, bool signal_all, bool carries_on);

  // With the control lock held too.
  void start(std::uint32_t qpn, const ibv_qp_attr& attributes);
  void reset();

  void set_qkey(std::uint32_t qkey) { requester_.set_qkey(qkey); }
  // Takes requests again after a failure.
  void recover() { failed_ = false; }

  int post(ibv_send_wr* request, ibv_send_wr** refused);
  // The error that post() would return, with nothing posted.
  int check(ibv_send_wr* request, ibv_send_wr** refused) const;
  // Goes on with the requests that could not finish at once, if it is time.
  void resume();
  // Completes what is left, and all that is posted later, as flushed.
  void flush(std::uint32_t qpn);

  std::uint32_t free_slots() const { return capacity_.max_send_wr - (posted_ - retired_.load()); }
  bool has_failed() const { return failed_; }
  bool is_waiting() const { return !parked_.empty(); }
  Clock::time_point resume_at() const { return resume_at_; }

  // Any thread. A request holds its slot until its completion, or a later one, has been polled.
  void retire(std::uint32_t count, bool succeeded) {
    if (audit_) audit_->on_retire(qpn_, count, succeeded);
    retired_.store(count);
  }
  // Null unless the mock is strict.
  SendAudit* audit() const { return audit_.get(); }

 private:
  // Copies of what a request points to, as the program may destroy it meanwhile.
  struct Handles {
    AddressHandle address{};
    ibv_mw window{};
    ibv_mr region{};
  };
  struct Parked {
    ibv_send_wr request{};
    std::vector<ibv_sge> sges;
    std::vector<std::byte> inline_bytes;
    Handles handles;
    Mischief mischief;
    Clock::time_point not_before;
  };

  int admit(const ibv_send_wr& request) const;
  void post_watched(const ibv_send_wr& request);
  Parked& park(const ibv_send_wr& request);
  bool attempt(const ibv_send_wr& request, const Mischief& mischief);
  bool retry_later(const ibv_send_wr& request, Outcome outcome);
  void complete(const ibv_send_wr& request, std::uint8_t status, std::uint32_t length);

  const Fabric& fabric_;
  const bool watched_;
  std::optional<Chaos> chaos_;
  const std::unique_ptr<SendAudit> audit_;
  CompletionQueue& completions_;
  const ibv_qp_type type_;
  const std::uint32_t opcodes_;
  const ibv_qp_cap capacity_;
  const unsigned forced_flags_;
  const bool carries_on_;
  Requester requester_;
  std::atomic<std::uint32_t> qpn_{0};
  std::uint8_t ack_timeout_ = 0;
  std::uint8_t retry_limit_ = 0;
  std::uint8_t rnr_retry_limit_ = 0;

  bool failed_ = false;
  std::uint32_t posted_ = 0;
  std::uint32_t finished_ = 0;
  std::atomic<std::uint32_t> retired_{0};

  // For the oldest parked request.
  std::list<Parked> parked_;
  Clock::time_point resume_at_;
  bool awaits_agent_ = false;
  std::uint8_t timeouts_ = 0;
  std::uint8_t rnr_retries_ = 0;
};

}  // namespace cqpoll::mock
