#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "cqpoll/timer.h"
#include "transport/adapters/protobuf/codec.h"
#include "transport/adapters/protobuf/outbox.h"

namespace cqpoll::detail {

// One of a channel's servers, with its connection. The channel's lock guards every member that can change.
struct Replica {
  enum class State : std::uint8_t {
    idle,         // there is no connection, and no attempt is planned
    backing_off,  // a timer will start the next attempt
    connecting,   // on brpc's wire, until the first probe has been answered
    open,
    draining,  // the connection takes no new call, and is closed behind its last answer
    closed,    // the channel has been destroyed
  };

  Replica(std::size_t its_index, std::string its_address, std::chrono::milliseconds first_backoff)
      : index(its_index), address(std::move(its_address)), backoff(first_backoff) {}

  bool has_connection() const { return state == State::open || state == State::draining; }

  const std::size_t index;
  const std::string address;
  // These are made ahead, so that calls can fail when there is no memory.
  const Error closed{Errc::closed, address + " closed the connection before it replied"};
  const Error frozen{Errc::timed_out,
                     address + " has answered nothing for a whole peer timeout; it is frozen or cut off"};

  State state = State::connecting;
  std::uint64_t attempts = 0;  // also the number of the latest attempt, by which late events are recognised
  Outbox outbox;
  const Codec* codec = nullptr;        // of the latest connection that has opened
  std::uint8_t announced_methods = 0;  // on the connection; see MethodNumbers
  std::size_t calls = 0;               // the live calls that have been sent on the connection
  Error last_error;                    // why the latest attempt or connection ended

  std::chrono::milliseconds backoff;
  std::chrono::steady_clock::time_point next_attempt;
  // The timers' handlers hold only weak pointers to the channel, so destroying the channel cancels them.
  TimerHandle backoff_timer;

  bool is_silent = false;    // it has not answered a probe, and gets calls only if every replica is silent
  bool is_frozen = false;    // its connection has been aborted for its silence
  bool owes_answer = false;  // a request has been sent since its latest message
  bool has_probe = false;    // one of those requests was a probe
  bool was_heard = false;    // since the previous check
  bool is_check_pending = false;
  std::int64_t silent_checks = 0;
  TimerHandle check_timer;
};

}  // namespace cqpoll::detail
