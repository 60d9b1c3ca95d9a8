#include "transport/memory/exposure.h"

#include "runtime/random.h"

namespace cqpoll {
namespace detail {

// The RegisteredMemory gets no blocking pool, so that the memory is deregistered before release() returns.
ExposureCore::ExposureCore(std::shared_ptr<ExposureTable> table, std::span<std::byte> bytes, MemoryRegions regions,
                           Access access)
    : table_(std::move(table)),
      memory_(make_guarded<RegisteredMemory>(bytes, std::move(regions), BlockingPool(), nullptr)) {
  key_.devices = memory_->keys();
  key_.fixed = {random_bits(), reinterpret_cast<std::uintptr_t>(bytes.data()), bytes.size(),
                static_cast<std::uint32_t>(access), static_cast<std::uint32_t>(key_.devices.size())};
}

void ExposureCore::release(const ReleaseToken& /*token*/) {
  if (generation_.is_inherited()) return;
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
  if (is_read) {
    reply.append(part);
  } else {
    request.copy_to(part, sizeof(header));
  }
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
