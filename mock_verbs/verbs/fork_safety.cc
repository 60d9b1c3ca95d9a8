#include "mock_verbs/verbs/fork_safety.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>

#include "mock_verbs/verbs/objects.h"

using namespace cqpoll::mock;
using namespace cqpoll::mock::verbs;

namespace {

std::atomic<bool> fork_init_called{false};

bool is_fork_safe() {
  return fork_init_called.load() || std::getenv("RDMAV_FORK_SAFE") != nullptr ||
         std::getenv("IBV_FORK_SAFE") != nullptr;
}

int advise(const Pages& pages, int advice) {
  return is_fork_safe() ? ::madvise(reinterpret_cast<void*>(pages.start), pages.bytes, advice) : 0;
}

}  // namespace

Pages::Pages(const void* address, std::size_t length) {
  const auto mask = static_cast<std::uintptr_t>(::getpagesize()) - 1;
  start = reinterpret_cast<std::uintptr_t>(address) & ~mask;
  bytes = length != 0 ? ((reinterpret_cast<std::uintptr_t>(address) + length + mask) & ~mask) - start : 0;
}

int verbs::keep_from_children(const Pages& pages) { return advise(pages, MADV_DONTFORK); }

void verbs::return_to_children(const Pages& pages, Opened& opened) {
  if (!is_fork_safe()) return;
  advise(pages, MADV_DOFORK);
  for (const Mr& other : opened.mrs) {
    const Pages theirs(other.addr, other.length);
    if (theirs.start < pages.start + pages.bytes && pages.start < theirs.start + theirs.bytes) {
      keep_from_children(theirs);
    }
  }
}

int ibv_fork_init() {
  fork_init_called.store(true);
  return 0;
}

ibv_fork_status ibv_is_fork_initialized() { return is_fork_safe() ? IBV_FORK_ENABLED : IBV_FORK_UNNEEDED; }

extern "C" int ibv_dontfork_range(void* base, std::size_t size) { return keep_from_children({base, size}); }
extern "C" int ibv_dofork_range(void* base, std::size_t size) { return advise({base, size}, MADV_DOFORK); }
