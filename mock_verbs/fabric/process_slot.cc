#include "mock_verbs/fabric/process_slot.h"

#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <ctime>

namespace cqpoll::mock {

void ProcessSlot::set_wake_bits(std::uint32_t bits) {
  wake_word.fetch_or(bits);
  // Wake the agent even if the bits were already set. The process that set them may have been stopped before this line.
  ::syscall(SYS_futex, &wake_word, FUTEX_WAKE, 1, nullptr, nullptr, 0);
}

std::uint32_t ProcessSlot::wait_for_notification(std::chrono::steady_clock::time_point deadline) {
  const auto nanoseconds = std::chrono::nanoseconds(deadline.time_since_epoch()).count();
  const timespec until{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  ::syscall(SYS_futex, &wake_word, FUTEX_WAIT_BITSET, 0, &until, nullptr, FUTEX_BITSET_MATCH_ANY);
  return wake_word.exchange(0);
}

std::uint64_t own_pid_namespace() {
  struct stat status {};
  return ::stat("/proc/self/ns/pid", &status) == 0 ? status.st_ino : 0;
}

}  // namespace cqpoll::mock
