#include "transport/memory/registered_memory.h"

#include <utility>

#include "runtime/out_of_memory.h"
#include "transport/memory/block.h"

namespace cqpoll {
namespace detail {

RegisteredMemory::RegisteredMemory(const MemoryRange& range, MemoryRegions regions, BlockingPool blocking,
                                   std::function<void()> on_release)
    : range_(range),
      blocking_(std::move(blocking)),
      owned_(std::make_shared<Owned>(Owned{std::move(regions), std::move(on_release)})) {
  for (const MemoryRegion& region : owned_->regions) keys_.emplace_back(region.device_id, region.key);
}

RegisteredMemory::~RegisteredMemory() {
  const auto call_on_release = [owned = owned_] {
    if (const std::function<void()> on_release = std::exchange(owned->on_release, nullptr)) on_release();
  };
  const auto deregister = [owned = owned_, call_on_release, background = blocking_.background()] {
    owned->regions.clear();
    if (owned->on_release && !try_post(background, call_on_release)) call_on_release();
  };
  if (PollerHandle::is_any_current() && try_post(blocking_, deregister)) return;
  owned_->regions.clear();
  call_on_release();
}

bool RegisteredMemory::contains(std::span<const std::byte> part) const {
  const auto offset = reinterpret_cast<std::uintptr_t>(part.data()) - reinterpret_cast<std::uintptr_t>(bytes().data());
  return part.empty() || (offset <= bytes().size() && part.size() <= bytes().size() - offset);
}

std::shared_ptr<const RegisteredMemory> MemoryCore::get() const {
  if (generation_.is_inherited()) return nullptr;
  const std::lock_guard lock(mutex_);
  return memory_;
}

void MemoryCore::release(const ReleaseToken& /*token*/) {
  if (generation_.is_inherited()) return;
  leave_scope();
  std::shared_ptr<const RegisteredMemory> released;  // declared first, so that it is destroyed outside the lock
  const std::lock_guard lock(mutex_);
  released.swap(memory_);
}

}  // namespace detail

Memory& Memory::operator=(Memory&& other) noexcept {
  Memory replaced(std::move(other));
  core_.swap(replaced.core_);
  return *this;
}

Memory::~Memory() {
  if (core_) core_->release({});
}

Memory::operator bool() const noexcept { return core_ && core_->get(); }
std::shared_ptr<detail::Resource> resource_of(const Memory& handle) { return handle.core_; }

Message Memory::message(std::span<const std::byte> part, std::function<void()> on_release) const {
  std::shared_ptr<const detail::RegisteredMemory> memory = core_ ? core_->get() : nullptr;
  if (!memory) throw Error(Errc::closed, "the memory is no longer registered");
  if (memory->is_on_gpu()) {
    throw Error(Errc::needs_device,
                "a message may be copied by the CPU, so it cannot be in GPU memory; use write_batch()");
  }
  if (!memory->contains(part)) throw Error(Errc::invalid_option, "those bytes are not inside the registered memory");
  return detail::MessageBlocks::borrow(part, std::move(memory), std::move(on_release));
}

}  // namespace cqpoll
