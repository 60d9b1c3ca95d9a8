#include "transport/memory/pool.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <deque>
#include <mutex>
#include <new>
#include <utility>
#include <vector>

#include "cqpoll/memory.h"
#include "runtime/poller_access.h"
#include "runtime/process.h"

extern "C" [[gnu::weak]] void __lsan_register_root_region(const void* start, std::size_t size);

namespace cqpoll::detail {
namespace {

// A size class takes this much of a region at a time, so that one region can serve several size classes.
constexpr std::size_t kSlabBytes = 64 * 1024;

std::size_t size_of(std::size_t size_class) { return kSmallestBlock << size_class; }

std::uint32_t cache_limit(std::size_t size_class) {
  return static_cast<std::uint32_t>(std::clamp<std::size_t>(512 * 1024 / size_of(size_class), 2, 256));
}

// A region is aligned to its size, so that the kernel can back it with one huge page and the NIC needs only one address
// translation for it.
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

struct CentralFreeList;
CentralFreeList& central_list();

// Maps a spare region and faults in its pages, on a PoolGrower's poller, before the region is needed.
struct GrowthTask final : Task {
  void run() noexcept override;
  bool is_posted = false;
};

// The blocks that are in no message and in no thread's cache. The mutex guards every member that is not atomic. A block
// that `is_reserved` is for a queue, and may use the part of the limit that messages may not.
struct CentralFreeList {
  std::size_t limit_for_messages() const { return limit / 4 * 3; }

  Block* take(std::size_t size_class, bool is_reserved) {
    const std::size_t size = size_of(size_class);
    if (in_use + size > (is_reserved ? limit : limit_for_messages())) return nullptr;
    if (free[size_class] == nullptr && !carve(size_class, is_reserved)) return nullptr;
    in_use += size;
    return std::exchange(free[size_class], free[size_class]->next_free);
  }

  void put(Block* block) {
    in_use -= block->capacity;
    block->next_free = std::exchange(free[block->size_class], block);
  }

  // Cuts a slab of the newest region into free blocks. Returns false if a new region is needed and cannot be had.
  bool carve(std::size_t size_class, bool is_reserved) {
    const std::size_t size = size_of(size_class);
    const std::size_t slab = std::max(size, kSlabBytes);
    if ((regions.empty() || carved + slab > kRegionBytes) && !add_region(is_reserved)) return false;
    for (const std::size_t end = carved + slab; carved < end; carved += size) {
      Block& block = headers.emplace_back();
      block.capacity = static_cast<std::uint32_t>(size);
      block.region = static_cast<std::uint32_t>(regions.size() - 1);
      block.size_class = static_cast<std::uint32_t>(size_class);
      block.data = regions.back() + carved;
      block.next_free = std::exchange(free[size_class], &block);
    }
    return true;
  }

  bool add_region(bool is_reserved) {
    if (!is_reserved && regions.size() * kRegionBytes >= limit_for_messages()) return false;
    // Mapping a region is slow, so a poller leaves that to a PoolGrower's poller if there is one.
    const bool is_left_to_a_grower = !is_reserved && PollerHandle::is_any_current() && ask_for_growth();
    if (spare == nullptr && is_left_to_a_grower) return false;
    regions.push_back(spare != nullptr ? spare : map_region());
    // Blocks hold tasks and lists of pieces, which point to the heap. A leak checker that did not scan the region would
    // report leaks, and so change the exit status.
    if (__lsan_register_root_region != nullptr) __lsan_register_root_region(regions.back(), kRegionBytes);
    spare = nullptr;
    carved = 0;
    return true;
  }

  // Returns whether another poller is going to map a spare region.
  bool ask_for_growth() {
    for (const PollerHandle* grower : growers) {
      if (grower->is_current()) return false;
      if (growth.is_posted) continue;
      const std::error_code refusal = grower->post(growth);
      growth.is_posted = !refusal;
    }
    return growth.is_posted;
  }

  std::atomic<bool> was_used{false};
  std::atomic<std::size_t> overflow{0};  // the bytes of blocks that are on the heap
  std::mutex mutex;
  std::size_t limit = std::size_t{256} << 20;
  std::size_t in_use = 0;
  std::array<Block*, kSizeClasses> free{};
  std::vector<std::byte*> regions;
  std::size_t carved = 0;      // how many bytes of the newest region have been cut into blocks
  std::deque<Block> headers;   // kept outside the regions, so that no device can overwrite them
  std::byte* spare = nullptr;  // a region that is mapped but not yet in use
  GrowthTask growth;
  std::vector<const PollerHandle*> growers;
};

void GrowthTask::run() noexcept {
  std::byte* region = nullptr;
  try {
    region = map_region();
    ::madvise(region, kRegionBytes, MADV_POPULATE_WRITE);
  } catch (const std::bad_alloc&) {
    // Messages go on using the heap, and fail only when the heap does.
  }
  const std::lock_guard lock(central_list().mutex);
  is_posted = false;
  if (central_list().spare == nullptr) {
    central_list().spare = region;
  } else if (region != nullptr) {
    ::munmap(region, kRegionBytes);
  }
}

// Fork safety may have kept registered regions out of the child. Blocks still point into those regions, so fresh pages
// are mapped in their place.
void on_fork_in_child() {
  for (std::byte* region : central_list().regions) {
    static_cast<void>(
        ::mmap(region, kRegionBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0));
  }
  central_list().growth.is_posted = false;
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
    central_list().put(block);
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

Block* take_from_pool(std::size_t size_class) {
  open_caches_once();
  BlockCache& cache = block_caches[size_class];
  CentralFreeList& central = central_list();
  const std::lock_guard lock(central.mutex);
  Block* block = central.take(size_class, false);
  if (block == nullptr) return nullptr;
  // Also fill the cache to half of its limit, from the blocks that are free already.
  const std::uint32_t half = cache_limit(size_class) / 2;
  while (cache.room > half && central.free[size_class] != nullptr) {
    Block* extra = central.take(size_class, false);
    if (extra == nullptr) break;
    extra->next_free = std::exchange(cache.top, extra);
    --cache.room;
  }
  ASAN_UNPOISON_MEMORY_REGION(block->data, block->capacity);
  return block;
}

Block* make_heap_block(std::size_t bytes) {
  auto block = std::make_unique<UnpooledBlock>();
  block->heap = std::make_unique_for_overwrite<std::byte[]>(bytes);
  block->data = block->heap.get();
  block->capacity = static_cast<std::uint32_t>(bytes);
  central_list().overflow += bytes;
  return block.release();
}

BlockRef allocate_reserved_block(std::size_t bytes) {
  const std::lock_guard lock(central_list().mutex);
  Block* block = central_list().take(size_class_of(bytes), true);
  if (block == nullptr) {
    throw Error(std::make_error_code(std::errc::not_enough_memory),
                "the buffer pool is at its limit of " + std::to_string(central_list().limit / 1024) +
                    " KiB; raise it with set_pool_limit() or --urma_pool_limit_mb");
  }
  ASAN_UNPOISON_MEMORY_REGION(block->data, block->capacity);
  return BlockRef(block);
}

void return_to_pool(Block* block) noexcept {
  if (!block->is_pooled()) {
    const std::unique_ptr<UnpooledBlock> unpooled(static_cast<UnpooledBlock*>(block));
    central_list().overflow -= unpooled->capacity;
    if (!unpooled->on_release) return;
    // On a poller this function may be deep inside the send path, which a callback that sends would enter again. So the
    // callback is posted there.
    if (!post_to_current_poller(unpooled->on_release)) unpooled->on_release();
    return;
  }
  open_caches_once();
  const std::lock_guard lock(central_list().mutex);
  move_to_central_list(block_caches[block->size_class], cache_limit(block->size_class) / 2);
  central_list().put(block);
}

std::span<std::byte> pool_region(std::uint32_t index) {
  const std::lock_guard lock(central_list().mutex);
  return {central_list().regions[index], kRegionBytes};
}

PoolGrower::PoolGrower(PollerHandle poller) : poller_(std::move(poller)) {
  open_caches_once();
  const std::lock_guard lock(central_list().mutex);
  central_list().growers.push_back(&poller_);
}

PoolGrower::~PoolGrower() {
  const std::lock_guard lock(central_list().mutex);
  std::erase(central_list().growers, &poller_);
}

}  // namespace cqpoll::detail

namespace cqpoll {

PoolUsage pool_usage() {
  detail::CentralFreeList& central = detail::central_list();
  const std::lock_guard lock(central.mutex);
  for (detail::BlockCache& cache : detail::block_caches) detail::move_to_central_list(cache, ~0U);
  const std::size_t regions = central.regions.size() + (central.spare != nullptr ? 1 : 0);
  return {central.limit, regions * detail::kRegionBytes, central.in_use, central.overflow.load()};
}

void set_pool_limit(std::size_t bytes) {
  const std::lock_guard lock(detail::central_list().mutex);
  detail::central_list().limit = bytes;
}

}  // namespace cqpoll
