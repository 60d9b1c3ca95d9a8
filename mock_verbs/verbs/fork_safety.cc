#include "mock_verbs/verbs/fork_safety.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>

#include "mock_verbs/fabric/fault_injection.h"
#include "mock_verbs/verbs/objects.h"

using namespace cqpoll::mock;
using namespace cqpoll::mock::verbs;

namespace {

std::atomic<bool> fork_init_called{false};
// Memory has been registered on an old kernel before ibv_fork_init(). As in libibverbs, that cannot be undone.
std::atomic<bool> has_unprotected_memory{false};

bool is_fork_safe() {
  return fork_init_called.load() || std::getenv("RDMAV_FORK_SAFE") != nullptr ||
         std::getenv("IBV_FORK_SAFE") != nullptr;
}

int advise(const Pages& pages, int advice) {
  return is_fork_safe() ? ::madvise(reinterpret_cast<void*>(pages.start), pages.bytes, advice) : 0;
}

bool is_on_old_kernel() noexcept try { return has_old_kernel(*current_fabric()); } catch (const std::exception&) {
  return false;  // There is no fabric, and so no fault.
}

// The mock's own queues survive a fork, so it can only report that a device's queues would not.
void report_unprotected_fork() {
  if (!is_on_old_kernel()) return;
  current_fabric()->launch_state().report_misuse(
      "fork() on an old kernel, with memory that was registered before ibv_fork_init(): the device would keep the "
      "child's copy of each page that this process writes to");
}

}  // namespace

Pages::Pages(const void* address, std::size_t length) {
  const auto mask = static_cast<std::uintptr_t>(::getpagesize()) - 1;
  start = reinterpret_cast<std::uintptr_t>(address) & ~mask;
  bytes = length != 0 ? ((reinterpret_cast<std::uintptr_t>(address) + length + mask) & ~mask) - start : 0;
}

int verbs::keep_from_children(const Pages& pages) { return advise(pages, MADV_DONTFORK); }

void verbs::protect_from_forks(const Pages& pages, Opened& opened) {
  keep_from_children(pages);
  if (is_fork_safe() || !has_old_kernel(opened.node().fabric())) return;
  if (!has_unprotected_memory.exchange(true)) ::pthread_atfork(report_unprotected_fork, nullptr, nullptr);
}

void verbs::return_to_children(const Pages& pages, Opened& opened) {
  if (!is_fork_safe()) return;
  advise(pages, MADV_DOFORK);
  for (const Mr& other : opened.mrs) {
    const Pages theirs(other.region.address, other.length);
    if (theirs.start < pages.start + pages.bytes && pages.start < theirs.start + theirs.bytes) {
      keep_from_children(theirs);
    }
  }
}

int ibv_fork_init() {
  if (has_unprotected_memory.load()) return EINVAL;
  fork_init_called.store(true);
  return 0;
}

ibv_fork_status ibv_is_fork_initialized() {
  if (is_fork_safe()) return IBV_FORK_ENABLED;
  return is_on_old_kernel() ? IBV_FORK_DISABLED : IBV_FORK_UNNEEDED;
}

extern "C" int ibv_dontfork_range(void* base, std::size_t size) { return keep_from_children({base, size}); }
extern "C" int ibv_dofork_range(void* base, std::size_t size) { return advise({base, size}, MADV_DOFORK); }
