#pragma once

#include <infiniband/verbs.h>

#include <cstddef>
#include <cstdint>
#include <list>
#include <optional>
#include <vector>

#include "mock_verbs/engine/completion_queue.h"
#include "mock_verbs/engine/node.h"
#include "mock_verbs/engine/requester.h"
#include "mock_verbs/engine/send_slots.h"
#include "mock_verbs/fabric/fault_injection.h"

namespace cqpoll::mock {

// Validates work requests, executes them, retries them and writes their completions. Most requests finish
// during the post and are never copied. The others are copied and deferred. The queue pair owns the send queue, and
// guards it with its lock.
class SendQueue {
 public:
  SendQueue(Node& node, Context& context, std::uint32_t pd, ibv_qp_type type, CompletionQueue& completions,
            const ibv_qp_cap& capacity, bool signal_all, bool continues_after_error);

  // The caller of these two functions also holds the control lock.
  void start(std::uint32_t qpn, const ibv_qp_attr& attributes);
  void reset();

  void set_qkey(std::uint32_t qkey) { requester_.set_qkey(qkey); }
  // Makes the queue execute requests again after a failure.
  void recover() { failed_ = false; }

  int post(ibv_send_wr* request, ibv_send_wr** bad_wr);
  // Like post(), but the requests keep their slots and never complete.
  int post_and_lose(ibv_send_wr* request, ibv_send_wr** bad_wr);
  // Returns the error that post() would return, but posts nothing.
  int check(ibv_send_wr* request, ibv_send_wr** bad_wr) const;
  // Continues with the deferred requests, if their time has come.
  void resume();
  // Completes the deferred requests, and all requests that are posted later, with a flush error.
  void flush(std::uint32_t qpn);

  SendSlots& slots() { return slots_; }
  bool has_failed() const { return failed_; }
  bool has_reported_failure() const { return has_reported_failure_; }
  bool is_waiting() const { return !deferred_.empty(); }
  Clock::time_point resume_at() const { return resume_at_; }

 private:
  // Copies of the objects that a request points to. The program may destroy the originals while the request is
  // deferred.
  struct Handles {
    AddressHandle address{};
    ibv_mw window{};
    ibv_mr region{};
  };
  struct Deferred {
    ibv_send_wr request{};
    std::vector<ibv_sge> sges;
    std::vector<std::byte> inline_bytes;
    Handles handles;
    InjectedFault injected;
    std::uint32_t count = 0;  // The request's ordinal, as the SendAudit knows it.
    bool has_waited = false;  // The call that posted the request has returned.
    Clock::time_point not_before;
    std::optional<Outcome> early_outcome;  // Set once the request has passed a READ. It still completes in order.
  };

  int validate(const ibv_send_wr& request) const;
  void post_instrumented(const ibv_send_wr& request);
  Deferred& defer(const ibv_send_wr& request);
  bool pass_waiting_reads();
  void audit_attempt(const Deferred& deferred);
  void audit_retry(const Deferred& deferred);
  bool attempt(const ibv_send_wr& request, const InjectedFault& injected);
  bool retry_later(const ibv_send_wr& request, Outcome outcome);
  void complete(const ibv_send_wr& request, std::uint8_t status, std::uint32_t length);

  NodeCore& node_;
  const Fabric& fabric_;
  SendAudit* const audit_;  // This is null unless the launch is in strict mode.
  const Api api_;
  const bool instrumented_;
  std::optional<Chaos> chaos_;
  SendSlots slots_;
  CompletionQueue& completions_;
  const ibv_qp_type type_;
  const std::uint32_t opcodes_;
  const ibv_qp_cap capacity_;  // Its max_inline_data is what a post may really carry.
  const std::uint32_t max_read_sges_;
  const unsigned forced_flags_;
  const bool continues_after_error_;
  Requester requester_;
  std::uint32_t qpn_ = 0;
  std::uint8_t ack_timeout_ = 0;
  std::uint8_t retry_limit_ = 0;
  std::uint8_t rnr_retry_limit_ = 0;

  bool failed_ = false;
  bool has_reported_failure_ = false;
  std::uint32_t finished_ = 0;

  // The members that follow this list describe the oldest deferred request.
  std::list<Deferred> deferred_;
  Clock::time_point resume_at_;
  bool awaits_agent_ = false;
  bool is_passing_ = false;  // A request that is passing a READ has begun a copy, and must finish it first.
  std::uint8_t timeouts_ = 0;
  std::uint8_t rnr_retries_ = 0;
};

}  // namespace cqpoll::mock
