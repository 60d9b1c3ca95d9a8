#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <deque>
#include <optional>

#include "mock_verbs/engine/chaos.h"
#include "mock_verbs/fabric/instruments.h"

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
class Backlog {
 public:
  Backlog(const Instruments& instruments, std::optional<Chaos> chaos) : instruments_(instruments), chaos_(chaos) {}

  bool empty() const { return waiting_.empty(); }
  std::uint32_t size() const { return static_cast<std::uint32_t>(waiting_.size()); }

  void push(const Completion& completion);
  // Moves the completions that one poll may see, at most `most`, to `take`.
  template <class Take>
  void poll(std::size_t most, Take take) {
    begin_poll();
    std::size_t index = 0;
    for (std::size_t taken = 0; taken < most; ++taken) {
      index = next_visible(index);
      if (index >= waiting_.size()) break;
      take(waiting_[index].completion);
      waiting_.erase(waiting_.begin() + static_cast<std::ptrdiff_t>(index));
    }
  }
  void disown(std::uint32_t qpn);
  void drop(std::uint32_t qpn);

  // Ends chaos's hiding, as a program that arms the queue or gets an event may count on seeing what is there.
  void reveal();
  // Whether a completion has come, or been released, since the last forget_news().
  bool has_news(bool solicited_only);
  void forget_news();

 private:
  struct Waiting {
    Completion completion;
    bool held = false;
    std::uint8_t hidden_for_polls = 0;
  };

  void note_news(const Completion& completion);
  void follow_releases();
  void begin_poll();
  std::size_t next_visible(std::size_t from) const;
  bool is_held(const Completion& completion) const;
  void scramble_undefined_fields(Completion& completion);

  const Instruments& instruments_;
  std::optional<Chaos> chaos_;
  std::deque<Waiting> waiting_;
  std::size_t held_count_ = 0;
  bool any_news_ = false;
  bool solicited_news_ = false;
};

}  // namespace cqpoll::mock
