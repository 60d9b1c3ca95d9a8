#include "transport/memory/registered_memory.h"

#include "runtime/poller_core.h"
#include "transport/memory/message_parts.h"

namespace cqpoll {
namespace detail {

RegisteredMemory::RegisteredMemory(const Devices& devices, std::span<std::byte> bytes, std::optional<Access> remote,
                                   PollerHandle background, std::function<void()> on_release)
    : bytes_(bytes),
      background_(std::move(background)),
      registrations_(std::make_shared<decltype(registrations_)::element_type>()) {
  for (const auto& device : bytes.empty() ? Devices() : devices) {
    try {
      const auto& registration = registrations_->emplace_back(device->register_memory(bytes, remote)).registration;
      if (registration) keys_.emplace_back(device->id(), registration->key());
    } catch (const Error& error) {
      if (!device->is_dead()) throw Error(error.code(), std::string(device->name()) + ": " + error.what());
    }
  }
  on_release_ = std::move(on_release);
}

RegisteredMemory::~RegisteredMemory() {
  const auto finish = [registrations = std::move(registrations_), on_release = std::move(on_release_)] {
    registrations->clear();
    if (on_release) on_release();
  };
  if (PollerCore::current == nullptr || background_.post(finish)) finish();
}

bool RegisteredMemory::contains(std::span<const std::byte> part) const {
  const auto offset = reinterpret_cast<std::uintptr_t>(part.data()) - reinterpret_cast<std::uintptr_t>(bytes_.data());
  return part.empty() || (offset <= bytes_.size() && part.size() <= bytes_.size() - offset);
}

std::shared_ptr<const RegisteredMemory> MemoryLease::get() const {
  if (generation_.is_inherited()) return nullptr;
  const std::lock_guard lock(mutex_);
  return memory_;
}

void MemoryLease::release(const ReleaseToken& /*hold*/) {
  if (generation_.is_inherited()) return;
  leave_scope();
  std::shared_ptr<const RegisteredMemory> share;
  const std::lock_guard lock(mutex_);
  share.swap(memory_);
}

}  // namespace detail

Memory& Memory::operator=(Memory&& other) noexcept {
  Memory replaced(std::move(other));
  lease_.swap(replaced.lease_);
  return *this;
}

Memory::~Memory() {
  if (lease_) lease_->release({});
}

Memory::operator bool() const noexcept { return lease_ && lease_->get(); }
std::shared_ptr<detail::Resource> resource_of(const Memory& handle) { return handle.lease_; }

Message Memory::message(std::span<const std::byte> part, std::function<void()> on_release) const {
  std::shared_ptr<const detail::RegisteredMemory> memory = lease_ ? lease_->get() : nullptr;
  if (!memory) throw Error(Errc::closed, "the memory is no longer registered");
  if (!memory->contains(part)) throw Error(Errc::invalid_option, "those bytes are not inside the registered memory");
  return detail::MessageBlocks::borrow(part, std::move(memory), std::move(on_release));
}

}  // namespace cqpoll
