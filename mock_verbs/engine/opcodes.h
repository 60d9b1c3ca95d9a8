#pragma once

#include <infiniband/verbs.h>

#include <cstdint>

// Groups the opcodes of send requests by what they do, and says which types of queue pair accept them.
namespace cqpoll::mock {

// A set of opcodes, with one bit for each opcode, as in ibv_qp_create_send_ops_flags.
template <ibv_wr_opcode... opcodes>
inline constexpr std::uint32_t kOpcodes = ((1U << opcodes) | ...);

inline constexpr std::uint32_t kMessages = kOpcodes<IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, IBV_WR_SEND_WITH_INV>;
inline constexpr std::uint32_t kWrites = kOpcodes<IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM>;
inline constexpr std::uint32_t kFetches =
    kOpcodes<IBV_WR_RDMA_READ, IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_FETCH_AND_ADD>;
inline constexpr std::uint32_t kWindowChanges = kOpcodes<IBV_WR_BIND_MW, IBV_WR_LOCAL_INV>;

constexpr bool is_among(ibv_wr_opcode opcode, std::uint32_t opcodes) {
  return static_cast<unsigned>(opcode) < 32 && (opcodes >> opcode & 1) != 0;
}

constexpr std::uint32_t opcodes_of(ibv_qp_type type) {
  if (type == IBV_QPT_UD) return kOpcodes<IBV_WR_SEND, IBV_WR_SEND_WITH_IMM>;
  return kMessages | kWrites | kWindowChanges | (type == IBV_QPT_RC ? kFetches : 0);
}

constexpr ibv_wc_opcode completion_opcode(ibv_wr_opcode opcode) {
  switch (opcode) {
    case IBV_WR_RDMA_WRITE:
    case IBV_WR_RDMA_WRITE_WITH_IMM: return IBV_WC_RDMA_WRITE;
    case IBV_WR_RDMA_READ: return IBV_WC_RDMA_READ;
    case IBV_WR_ATOMIC_CMP_AND_SWP: return IBV_WC_COMP_SWAP;
    case IBV_WR_ATOMIC_FETCH_AND_ADD: return IBV_WC_FETCH_ADD;
    case IBV_WR_BIND_MW: return IBV_WC_BIND_MW;
    case IBV_WR_LOCAL_INV: return IBV_WC_LOCAL_INV;
    default: return IBV_WC_SEND;
  }
}

}  // namespace cqpoll::mock
