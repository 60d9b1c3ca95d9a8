#pragma once

#include "mock_verbs/fabric/link_state.h"

namespace cqpoll::mock {

// Holds one queue pair's requests to the bandwidths of the ports at its two ends. A request is executed when its last
// byte would have arrived. The queue pair's lock guards the pacer.
class Pacer {
 public:
  struct End {
    LinkState::Port* port = nullptr;
    std::uint64_t bandwidth = 0;
  };

  Pacer(End near, End far) : near_(near), far_(far) {}

  // Call it for each attempt at the oldest request. Returns false if the request has to wait until due_at().
  bool is_due(std::size_t bytes, bool is_fetch) {
    const Clock::time_point now = Clock::now();
    if (!has_reserved_) {
      // Requests that have been waiting follow each other without a gap, however late the thread is that executes them.
      const Clock::time_point earliest = is_backlogged_ ? due_at_ : now;
      const End& from = is_fetch ? far_ : near_;
      const End& to = is_fetch ? near_ : far_;
      due_at_ = std::max(from.port->out.reserve(earliest, bytes, from.bandwidth),
                         to.port->in.reserve(earliest, bytes, to.bandwidth));
      has_reserved_ = is_backlogged_ = true;
    }
    return now >= due_at_;
  }
  Clock::time_point due_at() const { return due_at_; }

  void on_executed() { has_reserved_ = false; }
  // The queue pair has nothing to send, or cannot send.
  void on_idle() { has_reserved_ = is_backlogged_ = false; }

 private:
  const End near_;
  const End far_;
  Clock::time_point due_at_;
  bool has_reserved_ = false;
  bool is_backlogged_ = false;
};

}  // namespace cqpoll::mock
