#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <deque>
#include <optional>

#include "mock_verbs/engine/chaos.h"
#include "mock_verbs/fabric/launch_state.h"

namespace cqpoll::mock {

// A completion as the program will see it, and what polling it sets free.
struct Completion {
  ibv_wc wc{};
  bool is_receive = false;
  bool is_solicited = false;
  bool is_datagram = false;
  bool retires_sends = false;
  std::uint32_t sends_retired = 0;
};

// Completions that have left their lanes and wait to be polled. This is where a test holds them back and where chaos
// hides and reorders them; one work queue's completions always keep their order. The queue's lock guards it.
class PendingCompletions {
 public:
  PendingCompletions(const LaunchState& launch_state, std::optional<Chaos> chaos)
      : launch_state_(launch_state), chaos_(chaos) {}

  bool empty() const { return pending_.empty(); }
  std::uint32_t size() const { return static_cast<std::uint32_t>(pending_.size()); }

  void push(const Completion& completion);
  // Moves the completions that one poll may see, at most `most`, to `take`.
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

  // Ends chaos's hiding, as a program that arms the queue or gets an event may count on seeing what is there.
  void reveal();
  // Whether a completion has come, or been released, since the last forget_news().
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
