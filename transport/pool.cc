#include "transport/pool.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <deque>
#include <mutex>
#include <new>
#include <utility>
#include <vector>

#include "runtime/process.h"

namespace cqpoll::detail {
namespace {

// A size class grows by this much at a time, so that one region serves several.
constexpr std::size_t kSlabBytes = 64 * 1024;

std::size_t size_of(std::size_t size_class) { return kSmallestBlock << size_class; }

std::uint32_t cache_limit(std::size_t size_class) {
  return static_cast<std::uint32_t>(std::clamp<std::size_t>(512 * 1024 / size_of(size_class), 2, 256));
}

// Aligned to its size, so that the kernel can back it with one huge page and the NIC needs one translation.
std::byte* map_region() {
  void* mapped = ::mmap(nullptr, 2 * kRegionBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  auto* start = static_cast<std::byte*>(mapped);
  const std::size_t before = -reinterpret_cast<std::uintptr_t>(start) % kRegionBytes;
  if (before != 0) ::munmap(start, before);
  ::munmap(start + before + kRegionBytes, kRegionBytes - before);
  ::madvise(start + before, kRegionBytes, MADV_HUGEPAGE);
  return start + before;
}

// The blocks that no thread holds.
struct Depot {
  Block* take(std::size_t size_class) {
    if (free[size_class] == nullptr) carve(size_class);
    return std::exchange(free[size_class], free[size_class]->next_free);
  }

  void put(Block* block) { block->next_free = std::exchange(free[block->size_class], block); }

  void carve(std::size_t size_class) {
    const std::size_t size = size_of(size_class);
    const std::size_t slab = std::max(size, kSlabBytes);
    if (regions.empty() || carved + slab > kRegionBytes) {
      regions.push_back(map_region());
      carved = 0;
    }
    for (const std::size_t end = carved + slab; carved < end; carved += size) {
      Block& block = headers.emplace_back();
      block.capacity = static_cast<std::uint32_t>(size);
      block.region = static_cast<std::uint32_t>(regions.size() - 1);
      block.size_class = static_cast<std::uint32_t>(size_class);
      block.data = regions.back() + carved;
      put(&block);
    }
  }

  std::atomic<bool> was_used{false};
  std::mutex mutex;
  std::array<Block*, kSizeClasses> free{};
  std::vector<std::byte*> regions;
  std::size_t carved = 0;     // of the last region
  std::deque<Block> headers;  // outside the regions, where no device can overwrite them
};

Depot& depot();

// Fork safety may have kept registered regions out of the child. Blocks still point there, so fresh pages fill the
// holes.
void on_fork_in_child() {
  for (std::byte* region : depot().regions) {
    static_cast<void>(
        ::mmap(region, kRegionBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0));
  }
  depot().mutex.unlock();
}

Depot& depot() {
  static Depot* const instance = [] {
    if (::pthread_atfork([] { depot().mutex.lock(); }, [] { depot().mutex.unlock(); }, on_fork_in_child) != 0) {
      throw std::bad_alloc();
    }
    return new Depot;
  }();
  return *instance;
}

// At load, so that no fork can find its making half done.
[[gnu::constructor(101)]] void make_depot() { depot(); }

void move_to_depot(BlockCache& cache, std::uint32_t count) {
  for (; count > 0 && cache.top != nullptr; --count, ++cache.room) {
    depot().put(std::exchange(cache.top, cache.top->next_free));
  }
}

constinit thread_local bool caches_were_opened = false;

void close_caches(void* /*unused*/) {
  const std::lock_guard lock(depot().mutex);
  for (BlockCache& cache : block_caches) {
    move_to_depot(cache, ~0U);
    cache.room = 0;
  }
}

// A key, as registering a thread_local's destructor waits for the loader's lock, which a plug-in may hold while its
// constructor waits for this thread. A thread that cannot have one goes without caches.
void open_caches_once() {
  if (std::exchange(caches_were_opened, true)) return;
  if (!depot().was_used.exchange(true)) stay_loaded(on_fork_in_child);
  static pthread_key_t key;
  static const bool has_key = ::pthread_key_create(&key, close_caches) == 0;
  if (!has_key || ::pthread_setspecific(key, &key) != 0) return;
  for (std::size_t size_class = 0; size_class < kSizeClasses; ++size_class) {
    block_caches[size_class].room = cache_limit(size_class);
  }
}

}  // namespace

Block* take_from_pool(std::size_t size_class) {
  open_caches_once();
  BlockCache& cache = block_caches[size_class];
  Depot& shared = depot();
  const std::lock_guard lock(shared.mutex);
  Block* block = shared.take(size_class);
  for (const std::uint32_t half = cache_limit(size_class) / 2; cache.room > half && shared.free[size_class] != nullptr;
       --cache.room) {
    Block* extra = shared.take(size_class);
    extra->next_free = std::exchange(cache.top, extra);
  }
  return block;
}

void return_to_pool(Block* block) noexcept {
  open_caches_once();
  const std::lock_guard lock(depot().mutex);
  move_to_depot(block_caches[block->size_class], cache_limit(block->size_class) / 2);
  depot().put(block);
}

std::span<std::byte> pool_region(std::uint32_t index) {
  const std::lock_guard lock(depot().mutex);
  return {depot().regions[index], kRegionBytes};
}

}  // namespace cqpoll::detail
