#pragma once

#include <infiniband/verbs.h>

#include <cerrno>
#include <cstddef>
#include <memory>

#include "cqpoll/error.h"
#include "transport/backends/rdma/library_calls.h"

namespace cqpoll::detail {

using nic::Destroy;

using ContextHandle = std::unique_ptr<ibv_context, Destroy<ibv_close_device>>;
using PdHandle = std::unique_ptr<ibv_pd, Destroy<ibv_dealloc_pd>>;
using MrHandle = std::unique_ptr<ibv_mr, Destroy<ibv_dereg_mr>>;
using ChannelHandle = std::unique_ptr<ibv_comp_channel, Destroy<ibv_destroy_comp_channel>>;
using CqHandle = std::unique_ptr<ibv_cq, Destroy<ibv_destroy_cq>>;
using SrqHandle = std::unique_ptr<ibv_srq, Destroy<ibv_destroy_srq>>;
using QpHandle = std::unique_ptr<ibv_qp, Destroy<ibv_destroy_qp>>;

inline Error verbs_failure(const char* call, int error, std::size_t bytes = 0) {
  return {Errc::device_failure, nic::describe_failure(call, error, bytes)};
}

inline ibv_sge sge_of(const std::byte* data, std::size_t length, std::uint64_t key) {
  return {reinterpret_cast<std::uintptr_t>(data), static_cast<std::uint32_t>(length), static_cast<std::uint32_t>(key)};
}

// Returns `object`, which the verb named `call` has just made. Throws Error if it is null. `bytes` is how much memory
// the verb would have locked, if that is known.
template <class Object>
Object* made_by(const char* call, Object* object, std::size_t bytes = 0) {
  if (object == nullptr) throw verbs_failure(call, errno, bytes);
  return object;
}

}  // namespace cqpoll::detail
