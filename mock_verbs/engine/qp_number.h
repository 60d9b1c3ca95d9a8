#pragma once

#include <cstdint>

namespace cqpoll::mock {

// A queue pair's number says where its record is. The high bits are the process slot, and the low bits are the index
// into that process's Arena::queue_pairs.
inline constexpr std::uint32_t kQpIndexBits = 16;
constexpr std::uint32_t make_qpn(std::uint32_t slot, std::uint32_t index) { return slot << kQpIndexBits | index; }
constexpr std::uint32_t slot_of(std::uint32_t qpn) { return qpn >> kQpIndexBits; }
constexpr std::uint32_t index_of(std::uint32_t qpn) { return qpn & ((1U << kQpIndexBits) - 1); }

}  // namespace cqpoll::mock
