#include "transport/adapters/protobuf/call_table.h"

#include <bit>

namespace cqpoll::detail {

CallTable::Call& CallTable::add() {
  if (free_slots_.empty()) {
    free_slots_.reserve(std::bit_ceil(slots_.size() + 1));  // so that remove() cannot fail
    slots_.push_back({.id = slots_.size()});
    free_slots_.push_back(static_cast<std::uint32_t>(slots_.back().id));
  }
  Call& call = slots_[free_slots_.back()];
  free_slots_.pop_back();
  call.id += std::uint64_t{1} << 32;
  call.is_live = true;
  call.was_sent = false;
  return call;
}

CallTable::Call* CallTable::find(std::uint64_t id) {
  const auto slot = static_cast<std::uint32_t>(id);
  if (slot >= slots_.size()) return nullptr;
  Call& call = slots_[slot];
  return call.id == id && call.is_live ? &call : nullptr;
}

void CallTable::remove(Call& call) {
  call.is_live = false;
  call.request = {};
  free_slots_.push_back(static_cast<std::uint32_t>(call.id));
}

}  // namespace cqpoll::detail
