#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstddef>
#include <optional>

#include "mock_verbs/engine/queue_pair.h"
#include "mock_verbs/front/call.h"

// The header's macros of these names call the functions that this library defines.
#undef ibv_query_port
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

// The objects that programs hold: the public structure of libibverbs, with the engine's object behind it.
namespace cqpoll::mock::verbs {

struct ProviderData {
  std::array<std::byte, 128> zeros{};  // where vendor libraries look for their own
};

struct Device : ibv_device, ProviderData, ListedDevice {};

struct Pd : ibv_pd, Placed<Pd, Object::pd> {};
struct Mr : ibv_mr, Placed<Mr, Object::mr> {};

struct Channel : ibv_comp_channel, Placed<Channel, Object::channel> {
  std::optional<EventQueue> engine;
};

struct Cq : ibv_cq, Placed<Cq, Object::cq> {
  std::optional<CompletionQueue> engine;
};

struct Srq : ibv_srq, Placed<Srq, Object::srq> {
  std::optional<ReceiveQueue> engine;
};

struct Qp : ibv_qp, Placed<Qp, Object::qp> {
  bool signal_all = false;
  std::optional<QueuePair> engine;
};

// What is left on it when it closes is destroyed, as by the kernel.
struct Opened : verbs_context, OpenDevice {
  Owned<Pd> pds;
  Owned<Mr> mrs;
  Owned<Channel> channels;
  Owned<Cq> cqs;
  Owned<Srq> srqs;
  Owned<Qp> qps;
};

inline Device& own(ibv_device* device) { return static_cast<Device&>(*device); }
inline Opened& own(ibv_context* context) { return static_cast<Opened&>(*verbs_get_ctx(context)); }
inline Pd& own(ibv_pd* pd) { return static_cast<Pd&>(*pd); }
inline Mr& own(ibv_mr* mr) { return static_cast<Mr&>(*mr); }
inline Channel& own(ibv_comp_channel* channel) { return static_cast<Channel&>(*channel); }
inline Cq& own(ibv_cq* cq) { return static_cast<Cq&>(*cq); }
inline Srq& own(ibv_srq* srq) { return static_cast<Srq&>(*srq); }
inline Qp& own(ibv_qp* qp) { return static_cast<Qp&>(*qp); }

template <class Handle, class Body>
int control(Verb verb, Handle* handle, Body body) noexcept {
  Call call(verb, own(handle));
  return mock::control<Opened>(call, own(handle), body);
}

template <class Handle, class Body>
auto create(Verb verb, Handle* handle, Body body) noexcept {
  return mock::create<Opened>(verb, own(handle), body);
}

inline int poll_into(CompletionQueue& queue, int most, ibv_wc* completions) {
  ibv_wc* next = completions;
  queue.poll(static_cast<std::size_t>(std::max(most, 0)),
             [&](const Completion& completion) { *next++ = completion.wc; });
  return static_cast<int>(next - completions);
}

// Each fills in the calls that the header makes through the context.
void install_data_path(ibv_context_ops& ops);
void install_watched_data_path(ibv_context_ops& ops);

}  // namespace cqpoll::mock::verbs
