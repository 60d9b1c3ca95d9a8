#pragma once

#include <google/protobuf/service.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <vector>

#include "cqpoll/message.h"

namespace cqpoll::detail {

// The arguments of CallMethod() through which the application learns how a call ended. The application owns them, and
// they may be gone once `done` has run.
struct CallCompletion {
  google::protobuf::RpcController* controller = nullptr;  // may be null, or of a class other than rpc::Controller
  google::protobuf::Message* response = nullptr;
  google::protobuf::Closure* done = nullptr;
};

// A channel's unfinished calls, by id. Slots are reused, so the table stops allocating once it has grown. The owner
// must lock around every call.
class CallTable {
 public:
  struct Call {
    // The low 32 bits are the index of the slot. The high 32 bits count the uses of the slot, so that a late reply does
    // not match a newer call.
    std::uint64_t id = 0;
    bool is_live = false;  // false while the slot is free
    bool was_sent = false;
    CallCompletion completion;
    Message request;  // empty once the request has been sent
    std::chrono::steady_clock::time_point deadline;
  };

  // Whether `max_calls` calls are unfinished. The owner must never have added more calls than that.
  bool is_full(std::size_t max_calls) const { return free_slots_.empty() && slots_.size() == max_calls; }
  // Returns a live call with a new id. The caller fills in the completion, the request and the deadline.
  Call& add();
  // Returns null if no unfinished call has this id.
  Call* find(std::uint64_t id);
  // Frees the call's slot. This never allocates, and leaves iterators valid.
  void remove(Call& call);

  // Iteration visits the free slots too, so check `is_live`.
  auto begin() { return slots_.begin(); }
  auto end() { return slots_.end(); }

 private:
  std::deque<Call> slots_;
  std::vector<std::uint32_t> free_slots_;
};

}  // namespace cqpoll::detail
