#include "transport/adapters/protobuf/call_table.h"

namespace cqpoll::detail {

CallTable::Call& CallTable::add() {
  if (free_slots_.empty()) {
    free_slots_.push_front(slots_.emplace_back());
    slots_.back().id = slots_.size() - 1;
  }
  Call& call = free_slots_.front();
  free_slots_.pop_front();
  ++size_;
  call.id = std::uint64_t{++calls_added_} << 32 | static_cast<std::uint32_t>(call.id);
  call.is_live = true;
  return call;
}

CallTable::Call* CallTable::find(std::uint64_t id) {
  const auto slot = static_cast<std::uint32_t>(id);
  if (slot >= slots_.size()) return nullptr;
  Call& call = slots_[slot];
  return call.id == id && call.is_live ? &call : nullptr;
}

void CallTable::remove(Call& call) noexcept {
  constexpr std::size_t kSlotsToKeep = 1024;
  call.is_live = false;
  call.refused_by.reset();
  call.refusal.reset();
  call.application_code = 0;
  call.unlink();
  free_slots_.push_front(call);
  --size_;
  while (size_ == 0 && slots_.size() > kSlotsToKeep) slots_.pop_back();
}

}  // namespace cqpoll::detail
