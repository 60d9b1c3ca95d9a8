#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <deque>
#include <optional>

#include "mock_verbs/engine/chaos.h"
#include "mock_verbs/fabric/launch_state.h"

namespace cqpoll::mock {

// A completion as the program will see it, together with the send slots that polling the completion frees.
struct Completion {
  ibv_wc wc{};
  bool is_receive = false;
  bool is_solicited = false;
  bool is_datagram = false;
  bool retires_sends = false;
  std::uint32_t sends_retired = 0;
};

// The completions that have been taken out of the sub-CQs and are waiting to be polled. Here a test can hold
// completions back, and chaos can hide and reorder them. The completions of one work queue always keep their order. The
// completion queue owns this object and guards it with its lock.
class PendingCompletions {
 public:
  PendingCompletions(const LaunchState& launch_state, std::optional<Chaos> chaos)
      : launch_state_(launch_state), chaos_(chaos) {}

  bool empty() const { return pending_.empty(); }
  std::uint32_t size() const { return static_cast<std::uint32_t>(pending_.size()); }

  void push(const Completion& completion);
  // Removes at most `most` of the completions that this poll may see, and calls `take(completion)` for each.
  template <class Take>
  void poll(std::size_t most, Take take) {
    begin_poll();
    std::size_t index = 0;
    for (std::size_t taken = 0; taken < most; ++taken) {
      index = next_visible(index);
      if (index >= pending_.size()) break;
      take(pending_[index].completion);
      pending_.erase(pending_.begin() + static_cast<std::ptrdiff_t>(index));
    }
  }
  void detach_from_send_queue(std::uint32_t qpn);
  void drop(std::uint32_t qpn);

  // Makes every completion that chaos is hiding visible. A program that arms the queue or gets an event may rely on
  // seeing the completions that are already there.
  void reveal();
  // Returns whether a completion has arrived, or has been released, since the last clear_new_completions().
  bool has_new_completions(bool solicited_only);
  void clear_new_completions();

 private:
  struct Pending {
    Completion completion;
    bool held = false;
    std::uint8_t hidden_for_polls = 0;
  };

  void note_new_completion(const Completion& completion);
  void follow_releases();
  void begin_poll();
  std::size_t next_visible(std::size_t from) const;
  bool is_held(const Completion& completion) const;
  void scramble_undefined_fields(Completion& completion);

  const LaunchState& launch_state_;
  std::optional<Chaos> chaos_;
  std::deque<Pending> pending_;
  std::size_t held_count_ = 0;
  bool any_new_ = false;
  bool solicited_new_ = false;
};

}  // namespace cqpoll::mock
