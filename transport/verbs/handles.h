#pragma once

#include <infiniband/verbs.h>

#include <cerrno>
#include <cstddef>
#include <memory>

#include "cqpoll/error.h"

namespace cqpoll::detail {

// A destroy that fails, as on a removed device, leaves nothing more to do.
template <auto destroy>
struct Destroy {
  template <class Object>
  void operator()(Object* object) const noexcept {
    destroy(object);
  }
};

using ContextHandle = std::unique_ptr<ibv_context, Destroy<ibv_close_device>>;
using PdHandle = std::unique_ptr<ibv_pd, Destroy<ibv_dealloc_pd>>;
using MrHandle = std::unique_ptr<ibv_mr, Destroy<ibv_dereg_mr>>;
using ChannelHandle = std::unique_ptr<ibv_comp_channel, Destroy<ibv_destroy_comp_channel>>;
using CqHandle = std::unique_ptr<ibv_cq, Destroy<ibv_destroy_cq>>;
using SrqHandle = std::unique_ptr<ibv_srq, Destroy<ibv_destroy_srq>>;
using QpHandle = std::unique_ptr<ibv_qp, Destroy<ibv_destroy_qp>>;

// Names the call and the cause, and the remedy where that is the locked-memory limit. `bytes` is what the call would
// have locked, if known.
Error verbs_failure(const char* call, int error, std::size_t bytes = 0);

// The result of a verb that makes an object. Throws Error if it is null.
template <class Object>
Object* made_by(const char* call, Object* object, std::size_t bytes = 0) {
  if (object == nullptr) throw verbs_failure(call, errno, bytes);
  return object;
}

}  // namespace cqpoll::detail
