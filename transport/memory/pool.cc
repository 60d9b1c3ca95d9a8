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
#include "runtime/poller_core.h"
#include "runtime/process.h"

extern "C" [[gnu::weak]] void __lsan_register_root_region(const void* start, std::size_t size);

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

struct CentralFreeList;
CentralFreeList& depot();

// Maps a region and touches its pages, ahead of need.
struct Growth final : Task {
  void run() noexcept override;
  bool is_posted = false;
};

// The blocks that no thread holds. The mutex guards all but the atomics.
struct CentralFreeList {
  std::size_t share_of_messages() const { return limit / 4 * 3; }

  Block* take(std::size_t size_class, bool is_reserved) {
    const std::size_t size = size_of(size_class);
    if (in_use + size > (is_reserved ? limit : share_of_messages())) return nullptr;
    if (free[size_class] == nullptr && !carve(size_class, is_reserved)) return nullptr;
    in_use += size;
    return std::exchange(free[size_class], free[size_class]->next_free);
  }

  void put(Block* block) {
    in_use -= block->capacity;
    block->next_free = std::exchange(free[block->size_class], block);
  }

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
    if (!is_reserved && regions.size() * kRegionBytes >= share_of_messages()) return false;
    const bool is_left_to_a_grower = !is_reserved && PollerCore::current != nullptr && ask_for_growth();
    if (spare == nullptr && is_left_to_a_grower) return false;
    regions.push_back(spare != nullptr ? spare : map_region());
    // Blocks hold tasks and lists of pieces. A leak checker that overlooked them would change the exit status.
    if (__lsan_register_root_region != nullptr) __lsan_register_root_region(regions.back(), kRegionBytes);
    spare = nullptr;
    carved = 0;
    return true;
  }

  bool ask_for_growth() {
    for (const PollerHandle* grower : growers) {
      if (grower->is_current()) return false;
      growth.is_posted = growth.is_posted || !grower->post(growth);
    }
    return growth.is_posted;
  }

  std::atomic<bool> was_used{false};
  std::atomic<std::size_t> overflow{0};
  std::mutex mutex;
  std::size_t limit = std::size_t{256} << 20;
  std::size_t in_use = 0;
  std::array<Block*, kSizeClasses> free{};
  std::vector<std::byte*> regions;
  std::size_t carved = 0;     // of the last region
  std::deque<Block> headers;  // outside the regions, where no device can overwrite them
  std::byte* spare = nullptr;
  Growth growth;
  std::vector<const PollerHandle*> growers;
};

void Growth::run() noexcept {
  std::byte* region = nullptr;
  try {
    region = map_region();
    ::madvise(region, kRegionBytes, MADV_POPULATE_WRITE);
  } catch (const std::bad_alloc&) {  // messages go on to the heap, which has the last word
  }
  const std::lock_guard lock(depot().mutex);
  is_posted = false;
  if (depot().spare == nullptr) return static_cast<void>(depot().spare = region);
  if (region != nullptr) ::munmap(region, kRegionBytes);
}

// Fork safety may have kept registered regions out of the child. Blocks still point there, so fresh pages fill the
// holes.
void on_fork_in_child() {
  for (std::byte* region : depot().regions) {
    static_cast<void>(
        ::mmap(region, kRegionBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0));
  }
  depot().growth.is_posted = false;
  depot().mutex.unlock();
}

CentralFreeList& depot() {
  static CentralFreeList* const instance = [] {
    if (::pthread_atfork([] { depot().mutex.lock(); }, [] { depot().mutex.unlock(); }, on_fork_in_child) != 0) {
      throw std::bad_alloc();
    }
    return new CentralFreeList;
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
  CentralFreeList& shared = depot();
  const std::lock_guard lock(shared.mutex);
  Block* block = shared.take(size_class, false);
  if (block == nullptr) return nullptr;
  for (const std::uint32_t half = cache_limit(size_class) / 2; cache.room > half && shared.free[size_class] != nullptr;
       --cache.room) {
    Block* extra = shared.take(size_class, false);
    if (extra == nullptr) break;
    extra->next_free = std::exchange(cache.top, extra);
  }
  ASAN_UNPOISON_MEMORY_REGION(block->data, block->capacity);
  return block;
}

Block* make_heap_block(std::size_t bytes) {
  auto block = std::make_unique<UnpooledBlock>();
  block->heap = std::make_unique_for_overwrite<std::byte[]>(bytes);
  block->data = block->heap.get();
  block->capacity = static_cast<std::uint32_t>(bytes);
  depot().overflow += bytes;
  return block.release();
}

BlockRef allocate_reserved_block(std::size_t bytes) {
  const std::lock_guard lock(depot().mutex);
  Block* block = depot().take(size_class_of(bytes), true);
  if (block == nullptr) {
    throw Error(std::make_error_code(std::errc::not_enough_memory),
                "the buffer pool is at its limit of " + std::to_string(depot().limit / 1024) +
                    " KiB; raise it with set_pool_limit() or --urma_pool_limit_mb");
  }
  ASAN_UNPOISON_MEMORY_REGION(block->data, block->capacity);
  return BlockRef(block);
}

void return_to_pool(Block* block) noexcept {
  if (!block->is_pooled()) {
    const std::unique_ptr<UnpooledBlock> loose(static_cast<UnpooledBlock*>(block));
    depot().overflow -= loose->capacity;
    // On a poller this is deep inside the sender, which a callback that sends would enter again.
    if (!loose->on_release ||
        (PollerCore::current != nullptr && PollerCore::current->post(loose->on_release, Inbox::Admit::until_stopped)))
      return;
    loose->on_release();
    return;
  }
  open_caches_once();
  const std::lock_guard lock(depot().mutex);
  move_to_depot(block_caches[block->size_class], cache_limit(block->size_class) / 2);
  depot().put(block);
}

std::span<std::byte> pool_region(std::uint32_t index) {
  const std::lock_guard lock(depot().mutex);
  return {depot().regions[index], kRegionBytes};
}

PoolGrower::PoolGrower(PollerHandle poller) : poller_(std::move(poller)) {
  open_caches_once();
  const std::lock_guard lock(depot().mutex);
  depot().growers.push_back(&poller_);
}

PoolGrower::~PoolGrower() {
  const std::lock_guard lock(depot().mutex);
  std::erase(depot().growers, &poller_);
}

}  // namespace cqpoll::detail

namespace cqpoll {

PoolUsage pool_usage() {
  detail::CentralFreeList& depot = detail::depot();
  const std::lock_guard lock(depot.mutex);
  for (detail::BlockCache& cache : detail::block_caches) detail::move_to_depot(cache, ~0U);
  const std::size_t regions = depot.regions.size() + (depot.spare != nullptr ? 1 : 0);
  return {depot.limit, regions * detail::kRegionBytes, depot.in_use, depot.overflow.load()};
}

void set_pool_limit(std::size_t bytes) {
  const std::lock_guard lock(detail::depot().mutex);
  detail::depot().limit = bytes;
}

}  // namespace cqpoll
