#pragma once

// Counts each thread's calls of sched_yield(). Only one source file of a program may include this header.
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>

#include "tests/support/waiting.h"

namespace cqpoll::test {

inline constinit thread_local std::uint64_t yields_of_this_thread = 0;

inline std::uint64_t yields_of(const PollerHandle& poller) {
  Mailbox<std::uint64_t> count;
  poller.post([&] { count.put(yields_of_this_thread); });
  return count.take();
}

}  // namespace cqpoll::test

// NOLINTNEXTLINE(misc-definitions-in-headers)
extern "C" int sched_yield() noexcept {
  ++cqpoll::test::yields_of_this_thread;
  return static_cast<int>(::syscall(SYS_sched_yield));
}
