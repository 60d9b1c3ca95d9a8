#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "mock_verbs/engine/arena.h"
#include "mock_verbs/engine/receive_ring.h"

namespace cqpoll::mock {

// Strict mode uses this class to remember which memory a process's requests name. The mock usually executes a request
// at once, which would otherwise hide a program that reuses or frees the memory too early.
//
// A program may take its buffer back once it knows that the request was delivered. A completion tells it so, but so
// does any reply. The audit of a request therefore ends as soon as something may have told the program, and a change
// is a misuse only before then. docs/mock.md gives the rules.
//
// A request is named by its queue pair and by `count`, its ordinal among the requests posted there. The node owns the
// audit. Any thread may call it, and its lock is a leaf lock.
class SendAudit {
 public:
  struct Sender {
    Api api = Api::verbs;
    bool signals_all = false;
    bool sends_datagrams = false;
    bool waits_at_fence = false;  // An earlier request has a fence, and has not been executed yet.
  };

  SendAudit(Arena& arena, LaunchState& launch_state);

  // A reply may be received into the buffer of the request that it answers, so the audit must know the receives.
  void add(const ReceiveRing& receives);
  void remove(const ReceiveRing& receives);

  void on_post(std::uint32_t qpn, std::uint32_t count, const ibv_send_wr& request, const Sender& sender);
  // Call this before each attempt to execute a request. `target` is null if the request can reach no process.
  // `has_waited` says that the call which posted the request has returned.
  void on_attempt(std::uint32_t qpn, std::uint32_t count, ibv_wr_opcode opcode, Arrivals* target, bool has_waited);
  // The attempt has delivered nothing, and will be repeated.
  void on_retry(std::uint32_t qpn, std::uint32_t count);
  // The program has polled the completion that covers the requests up to `count`.
  void on_retire(std::uint32_t qpn, std::uint32_t count, bool succeeded);
  void on_receive_polled(std::uint32_t qpn);
  void clear(std::uint32_t qpn);

  // Forgets the requests that name `key`, because their memory may be unmapped next. Returns the wr_id of the oldest
  // one that the program cannot know to have been delivered.
  std::optional<std::uint64_t> forget_users_of(std::uint32_t qpn, std::uint32_t key);

 private:
  // The counts just before a request was executed. Only what arrives later can be a reply to the request.
  struct Delivery {
    std::uint64_t messages;
    std::uint64_t writes;
    const Arrivals* peer;  // This is null unless the request went to another process.
    std::uint64_t polled_by_peer;
    bool is_write;
  };
  struct Posted {
    std::uint32_t count;
    std::uint64_t wr_id;
    bool is_signalled;
    bool is_fenced;
    std::vector<ibv_sge> sges;
    std::optional<std::size_t> digest;  // A hash of the buffer, if the request reads the buffer.
    std::optional<Delivery> delivery;   // This is set only if there is a digest.
  };
  struct Queue {
    Sender sender;
    std::uint64_t writes_to_self = 0;  // A queue's own WRITEs into this process are no replies to its requests.
    std::deque<Posted> posted;
  };

  Posted* find(std::uint32_t qpn, std::uint32_t count);
  std::optional<std::size_t> digest_of(const std::vector<ibv_sge>& sges) const;
  bool has_reply_in_memory(const Queue& queue, const Posted& posted) const;
  static bool may_have_reply_elsewhere(const Posted& posted);
  bool may_be_known_delivered(const Queue& queue, const Posted& posted) const;
  bool has_received_into(const Posted& posted) const;
  bool has_changed(Posted& posted) const;
  static std::string describe_change(std::uint32_t qpn, const Queue& queue, const Posted& posted);
  void verify(std::uint32_t qpn, const Queue& queue, Posted& posted);
  void end_audits(std::uint32_t replying_qpn, bool is_message);

  Arena& arena_;
  LaunchState& launch_state_;
  std::mutex mutex_;
  bool has_warned_ = false;
  std::set<const ReceiveRing*> receive_rings_;
  std::map<std::uint32_t, Queue> queues_;  // A queue pair that has nothing to audit may be absent.
};

}  // namespace cqpoll::mock
