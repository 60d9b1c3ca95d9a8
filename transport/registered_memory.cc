#include "transport/registered_memory.h"

#include "runtime/poller_core.h"
#include "transport/message_parts.h"
#include "transport/random.h"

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
  if (birth_.is_inherited()) return nullptr;
  const std::lock_guard lock(mutex_);
  return memory_;
}

void MemoryLease::release(const Hold& /*hold*/) {
  if (birth_.is_inherited()) return;
  leave_scope();
  std::shared_ptr<const RegisteredMemory> share;
  const std::lock_guard lock(mutex_);
  share.swap(memory_);
}

// With no background poller to leave it to, the deregistration is over when release() returns.
ExposureCore::ExposureCore(std::shared_ptr<ExposureTable> table, const Devices& devices, std::span<std::byte> bytes,
                           Access access)
    : table_(std::move(table)),
      memory_(make_guarded<RegisteredMemory>(devices, bytes, access, PollerHandle(), nullptr)) {
  key_.devices = memory_->keys();
  key_.fixed = {random_bits(), reinterpret_cast<std::uintptr_t>(bytes.data()), bytes.size(),
                static_cast<std::uint32_t>(access), static_cast<std::uint32_t>(key_.devices.size())};
}

void ExposureCore::release(const Hold& /*hold*/) {
  if (birth_.is_inherited()) return;
  leave_scope();
  table_->remove(key_.fixed.token);
  const std::lock_guard lock(mutex_);
  memory_.reset();
}

bool ExposureCore::serve(const OperationHeader& header, const Message& request, Message& reply) {
  const bool is_read = header.kind == OperationHeader::Kind::read;
  const std::shared_lock lock(mutex_);
  if (!memory_ || !key_.allows(is_read ? Access::read : Access::write, header.offset, header.length)) return false;
  const std::span<std::byte> part = memory_->bytes().subspan(header.offset, header.length);
  is_read ? reply.append(part) : static_cast<void>(request.copy_to(part, sizeof(header)));
  return true;
}

void ExposureTable::add(const std::shared_ptr<ExposureCore>& exposure) {
  const std::lock_guard lock(mutex_);
  exposures_.emplace(exposure->key().fixed.token, exposure);
}

void ExposureTable::remove(std::uint64_t token) {
  const std::lock_guard lock(mutex_);
  exposures_.erase(token);
}

std::shared_ptr<ExposureCore> ExposureTable::find(std::uint64_t token) const {
  const std::shared_lock lock(mutex_);
  const auto found = exposures_.find(token);
  return found != exposures_.end() ? found->second.lock() : nullptr;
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
  return detail::MessageParts::borrow(part, std::move(memory), std::move(on_release));
}

Exposure& Exposure::operator=(Exposure&& other) noexcept {
  Exposure replaced(std::move(other));
  core_.swap(replaced.core_);
  return *this;
}

Exposure::~Exposure() { revoke(); }
std::string Exposure::key() const { return core_ ? core_->key().encode() : ""; }
std::shared_ptr<detail::Resource> resource_of(const Exposure& handle) { return handle.core_; }

void Exposure::revoke() const noexcept {
  if (const std::shared_ptr<detail::ExposureCore> core = core_) core->release({});
}

}  // namespace cqpoll
