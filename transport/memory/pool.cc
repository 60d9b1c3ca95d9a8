#include "transport/memory/pool.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <mutex>
#include <new>
#include <utility>
#include <vector>

#include "cqpoll/memory.h"
#include "runtime/out_of_memory.h"
#include "runtime/poller_access.h"
#include "runtime/process.h"
#include "transport/memory/arena.h"

namespace cqpoll::detail {
namespace {

using Lock = std::unique_lock<std::mutex>;

std::uint32_t cache_limit(std::size_t size_class) {
  return static_cast<std::uint32_t>(std::clamp<std::size_t>(512 * 1024 / size_of_class(size_class), 2, 256));
}

struct CentralFreeList;
CentralFreeList& central_list();

// Runs on a PoolGrower's background poller, and has a blocking thread map a spare region before it is needed.
struct GrowthTask final : Task {
  void run() noexcept override;

  BlockingPool grower;
  bool is_under_way = false;
};

// The blocks that are in no message and in no thread's cache. The mutex guards every member that is not atomic, and is
// never held during a system call. A block that `is_reserved` is for a queue, and may use the part of the limit that
// messages may not.
struct CentralFreeList {
  std::size_t limit_for(bool is_reserved) const { return is_reserved ? limit : limit / 4 * 3; }
  bool has_room_for(std::size_t size_class, bool is_reserved) const {
    return pooled.bytes_in_use() + size_of_class(size_class) <= limit_for(is_reserved);
  }

  // The pool grows before it cuts a slab again, so that two classes do not take each other's slabs in steady traffic.
  // Throws std::bad_alloc.
  Block* take(Lock& lock, std::size_t size_class, bool is_reserved) {
    while (has_room_for(size_class, is_reserved)) {
      if (Block* block = pooled.take(size_class)) return block;
      if (grow(lock, is_reserved)) continue;
      pooled.reclaim_empty_slabs();
      return pooled.take(size_class);
    }
    return nullptr;
  }

  // Returns false if the pool may not grow, or cannot grow yet.
  bool grow(Lock& lock, bool is_reserved) {
    if (!is_reserved && pooled.region_count() * kRegionBytes >= limit_for(false)) return false;
    // Mapping a region is slow, so a poller leaves that to a PoolGrower if there is one.
    const bool is_left_to_a_grower = !is_reserved && PollerHandle::is_any_current() && ask_for_growth();
    if (spare) {
      pooled.add(std::move(spare));
      return true;
    }
    if (is_left_to_a_grower) return false;
    lock.unlock();
    offer_spare(std::make_shared<Region>());
    lock.lock();
    return true;
  }

  // The caller must not hold the mutex, because the region is unmapped if there is a spare region already.
  void offer_spare(std::shared_ptr<Region> region) {
    const Lock lock(mutex);
    if (!spare) spare.swap(region);
  }

  // Returns whether a grower is going to map a spare region.
  bool ask_for_growth() {
    for (const BlockingPool* grower : growers) {
      if (growth.is_under_way) break;
      growth.grower = *grower;
      const std::error_code refusal = grower->background().post(growth);
      growth.is_under_way = !refusal;
      if (refusal) growth.grower = {};
    }
    return growth.is_under_way;
  }

  std::atomic<bool> was_used{false};
  std::mutex mutex;
  std::size_t limit = std::size_t{256} << 20;
  Arena pooled{Arena::Kind::pooled};
  Arena overflow{Arena::Kind::overflow};
  std::shared_ptr<Region> spare;  // mapped, but not yet in use
  std::chrono::steady_clock::time_point last_trim;
  GrowthTask growth;
  std::vector<const BlockingPool*> growers;
};

void end_growth() {
  const Lock lock(central_list().mutex);
  central_list().growth.is_under_way = false;
}

// If memory runs out here, messages go on using the overflow regions, and fail only when those do.
void map_spare_region() {
  unless_out_of_memory([] {
    auto region = std::make_shared<Region>();
    ::madvise(region->bytes().data(), kRegionBytes, kPopulateWrite);
    central_list().offer_spare(std::move(region));
  });
  end_growth();
}

void GrowthTask::run() noexcept {
  if (!try_post(std::exchange(grower, {}), map_spare_region)) end_growth();
}

void on_fork_in_child() {
  central_list().pooled.restore_after_fork();
  central_list().growth.is_under_way = false;
  central_list().mutex.unlock();
}

CentralFreeList& central_list() {
  static CentralFreeList* const instance = [] {
    if (::pthread_atfork([] { central_list().mutex.lock(); }, [] { central_list().mutex.unlock(); },
                         on_fork_in_child) != 0) {
      throw std::bad_alloc();
    }
    return new CentralFreeList;
  }();
  return *instance;
}

// The list is made at load, so that no fork can happen while it is half made.
[[gnu::constructor(101)]] void make_central_list() { central_list(); }

// Moves up to `count` blocks. The caller must hold the central list's mutex.
void move_to_central_list(BlockCache& cache, std::uint32_t count) {
  for (std::uint32_t moved = 0; moved < count && cache.top != nullptr; ++moved) {
    Block* block = cache.top;
    cache.top = block->next_free;
    ++cache.room;
    central_list().pooled.put(block);
  }
}

constinit thread_local bool caches_were_opened = false;

void close_caches(void* /*unused*/) {
  const std::lock_guard lock(central_list().mutex);
  for (BlockCache& cache : block_caches) {
    move_to_central_list(cache, ~0U);
    cache.room = 0;
  }
}

// A pthread key closes the caches when the thread ends. A thread_local's destructor would not do: registering one waits
// for the dynamic loader's lock, which a plug-in may hold while its constructor waits for this thread. A thread that
// cannot set the key works without caches.
void open_caches_once() {
  if (caches_were_opened) return;
  caches_were_opened = true;
  if (!central_list().was_used.exchange(true)) stay_loaded(on_fork_in_child);
  static pthread_key_t key;
  static const bool has_key = ::pthread_key_create(&key, close_caches) == 0;
  if (!has_key || ::pthread_setspecific(key, &key) != 0) return;
  for (std::size_t size_class = 0; size_class < kSizeClasses; ++size_class) {
    block_caches[size_class].room = cache_limit(size_class);
  }
}

}  // namespace

constinit thread_local std::array<BlockCache, kSizeClasses + 1> block_caches{};

Block* take_from_pool(std::size_t size_class) noexcept try {
  open_caches_once();
  BlockCache& cache = block_caches[size_class];
  CentralFreeList& central = central_list();
  Lock lock(central.mutex);
  Block* block = central.take(lock, size_class, false);
  if (block == nullptr) return nullptr;
  // Also fill the cache to half of its limit, from the blocks that are free already.
  const std::uint32_t half = cache_limit(size_class) / 2;
  while (cache.room > half && central.pooled.has_free_block(size_class) && central.has_room_for(size_class, false)) {
    Block* extra = central.pooled.take(size_class);
    extra->next_free = std::exchange(cache.top, extra);
    --cache.room;
  }
  ASAN_UNPOISON_MEMORY_REGION(block->data, block->capacity);
  return block;
} catch (const std::bad_alloc&) {
  return nullptr;
}

Block* take_overflow_block(std::size_t size_class) {
  CentralFreeList& central = central_list();
  std::shared_ptr<Region> region;  // declared first, so that a region which is not needed is unmapped without the lock
  for (;; region = std::make_shared<Region>()) {
    const Lock lock(central.mutex);
    if (!central.overflow.has_free_block(size_class)) central.overflow.reclaim_empty_slabs();
    Block* block = central.overflow.take(size_class);
    if (block == nullptr && region) {
      central.overflow.add(std::move(region));
      block = central.overflow.take(size_class);
    }
    if (block == nullptr) continue;
    ASAN_UNPOISON_MEMORY_REGION(block->data, block->capacity);
    return block;
  }
}

BlockRef allocate_reserved_block(std::size_t bytes) {
  Lock lock(central_list().mutex);
  Block* block = central_list().take(lock, size_class_of(bytes), true);
  if (block == nullptr) {
    throw Error(std::make_error_code(std::errc::not_enough_memory),
                "the buffer pool is at its limit of " + std::to_string(central_list().limit / 1024) +
                    " KiB; raise it with set_pool_limit() or --urma_pool_limit_mb");
  }
  ASAN_UNPOISON_MEMORY_REGION(block->data, block->capacity);
  return BlockRef(block);
}

void return_to_pool(Block* block) noexcept {
  if (block->is_borrowed()) {
    std::unique_ptr<BorrowedBlock> borrowed(static_cast<BorrowedBlock*>(block));
    if (is_lingering_at_exit()) {
      leak({std::shared_ptr<void>(), borrowed.release()});
      return;
    }
    if (!borrowed->on_release) return;
    // On a poller this function may be deep inside the send path, which a callback that sends would enter again. So the
    // callback is posted there.
    if (!post_to_current_poller(borrowed->on_release)) borrowed->on_release();
    return;
  }
  open_caches_once();
  const Lock lock(central_list().mutex);
  if (!block->is_pooled()) {
    central_list().overflow.put(block);
    return;
  }
  move_to_central_list(block_caches[block->size_class], cache_limit(block->size_class) / 2);
  central_list().pooled.put(block);
}

std::shared_ptr<Region> pool_region(RegionId id) {
  const Lock lock(central_list().mutex);
  return central_list().pooled.region(id);
}

void trim_pool(const BlockingPool& blocking) {
  constexpr std::size_t kRegionsToKeep = 2;  // so that light traffic never waits for a registration
  CentralFreeList& central = central_list();
  std::array<std::vector<std::shared_ptr<Region>>, 2> retired;
  Lock lock(central.mutex);
  const auto now = std::chrono::steady_clock::now();
  if (now - central.last_trim < kTrimInterval) return;
  central.last_trim = now;
  retired[0] = central.pooled.retire_idle_regions(kRegionsToKeep);
  retired[1] = central.overflow.retire_idle_regions(0);
  lock.unlock();
  if (!retired[0].empty() || !retired[1].empty()) blocking.post([regions = std::move(retired)] {});
}

PoolGrower::PoolGrower(BlockingPool blocking) : blocking_(std::move(blocking)) {
  open_caches_once();
  const std::lock_guard lock(central_list().mutex);
  central_list().growers.push_back(&blocking_);
}

PoolGrower::~PoolGrower() {
  const std::lock_guard lock(central_list().mutex);
  std::erase(central_list().growers, &blocking_);
}

}  // namespace cqpoll::detail

namespace cqpoll {

PoolUsage pool_usage() {
  detail::CentralFreeList& central = detail::central_list();
  const std::lock_guard lock(central.mutex);
  for (detail::BlockCache& cache : detail::block_caches) detail::move_to_central_list(cache, ~0U);
  const std::size_t regions = central.pooled.region_count() + (central.spare ? 1 : 0);
  return {central.limit, regions * detail::kRegionBytes, central.pooled.bytes_in_use(),
          central.overflow.bytes_in_use()};
}

void set_pool_limit(std::size_t bytes) {
  const std::lock_guard lock(detail::central_list().mutex);
  detail::central_list().limit = bytes;
}

}  // namespace cqpoll
