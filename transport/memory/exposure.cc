#include "transport/memory/exposure.h"

#include <algorithm>

#include "runtime/random.h"

namespace cqpoll {
namespace detail {

// The RegisteredMemory gets no blocking pool, so that the memory is deregistered before release() returns.
ExposureCore::ExposureCore(std::shared_ptr<ExposureTable> table, const MemoryRange& range, MemoryRegions regions,
                           Access access)
    : table_(std::move(table)),
      memory_(make_guarded<RegisteredMemory>(range, std::move(regions), BlockingPool(), nullptr)) {
  key_.devices = memory_->keys();
  key_.fixed = {random_bits(), reinterpret_cast<std::uintptr_t>(range.bytes.data()), range.bytes.size(),
                static_cast<std::uint32_t>(access) | (range.is_on_gpu ? RemoteKey::kOnGpu : 0),
                static_cast<std::uint32_t>(key_.devices.size())};
}

void ExposureCore::release(const ReleaseToken& /*token*/) {
  if (generation_.is_inherited()) return;
  leave_scope();
  table_->remove(key_.fixed.token);
  const std::lock_guard lock(mutex_);
  memory_.reset();
}

// The caller must hold the mutex.
bool ExposureCore::allows(Access access, std::span<const RemotePiece> pieces) const {
  const auto is_allowed = [&](const RemotePiece& piece) { return key_.allows(access, piece.offset, piece.length); };
  return memory_ && !memory_->is_on_gpu() && std::ranges::all_of(pieces, is_allowed);
}

bool ExposureCore::read(std::span<const RemotePiece> pieces, Message& reply) {
  const std::shared_lock lock(mutex_);
  if (!allows(Access::read, pieces)) return false;
  for (const RemotePiece& piece : pieces) reply.append(memory_->bytes().subspan(piece.offset, piece.length));
  return true;
}

bool ExposureCore::write(std::span<const RemotePiece> pieces, Message source) {
  const std::shared_lock lock(mutex_);
  if (!allows(Access::write, pieces)) return false;
  for (const RemotePiece& piece : pieces)
    source.drop_front(source.copy_to(memory_->bytes().subspan(piece.offset, piece.length)));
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
