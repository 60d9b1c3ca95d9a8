#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstddef>
#include <mutex>
#include <optional>

#include "mock_verbs/engine/queue_pair.h"
#include "mock_verbs/front/call.h"
#include "mock_verbs/verbs/request_batch.h"

// <infiniband/verbs.h> defines these names as macros, which would hide the functions that this library has to define.
#undef ibv_query_port
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

// The objects that verbs programs hold. Each object is libibverbs' public structure, extended with the engine's object.
// to_mock() converts a pointer to the public structure into the whole object.
namespace cqpoll::mock::verbs {

struct ProviderData {
  std::array<std::byte, 128> zeros{};  // Vendor libraries look for their private data here, and must find only zeros.
};

struct Device : ibv_device, ProviderData, ListedDevice {
  Device() : ibv_device() {}
};

// Each extended structure begins with the fields of the plain structure, and <infiniband/verbs.h> casts between the
// two.
template <class Plain, class Extended>
struct Extensible : Plain {
  Extended& extended() { return *reinterpret_cast<Extended*>(this); }

  std::array<std::byte, sizeof(Extended) - sizeof(Plain)> extension{};
};

struct Pd : ibv_pd, TrackedObject<Pd, Object::pd> {};
struct Mw : ibv_mw, TrackedObject<Mw, Object::mw> {};
struct Ah : AddressHandle, TrackedObject<Ah, Object::ah> {};

struct Mr : ibv_mr, TrackedObject<Mr, Object::mr> {
  // The caller holds the control lock.
  void remove_keys(Node& node) const;

  Region region;
  std::optional<std::uint32_t> remote_handle;  // The rkey, if it differs from the lkey.
  std::shared_ptr<void> dma_buf;               // The mapping of the memfd that stands for a dma-buf.
};

struct Channel : ibv_comp_channel, TrackedObject<Channel, Object::channel> {
  std::optional<EventQueue> engine;
};

struct Cq : Extensible<ibv_cq, ibv_cq_ex>, TrackedObject<Cq, Object::cq> {
  std::optional<CompletionQueue> engine;
  Datagrams* datagrams = nullptr;  // The node owns this service. The pointer is kept here for the data path.
  std::uint64_t readable_fields = 0;
  std::mutex polling;  // This mutex is held from ibv_start_poll() to ibv_end_poll().
  ibv_wc current{};
};

struct Srq : ibv_srq, TrackedObject<Srq, Object::srq> {
  std::optional<ReceiveQueue> engine;
  Datagrams* datagrams = nullptr;  // The node owns this service. The pointer is kept here for the data path.
};

struct Qp : Extensible<ibv_qp, ibv_qp_ex>, TrackedObject<Qp, Object::qp> {
  bool signal_all = false;
  std::optional<QueuePair> engine;
  std::unique_ptr<RequestBatch> batch;  // This is null unless the queue pair was created for ibv_wr_*.
};

// An opened context, which owns every object that is created on it. Closing the context destroys the objects that are
// left, as the kernel does.
struct Opened : verbs_context, OpenDevice {
  ObjectList<Pd> pds;
  ObjectList<Mr> mrs;
  ObjectList<Mw> mws;
  ObjectList<Ah> ahs;
  ObjectList<Channel> channels;
  ObjectList<Cq> cqs;
  ObjectList<Srq> srqs;
  ObjectList<Qp> qps;
};

inline Device& to_mock(ibv_device* device) { return static_cast<Device&>(*device); }
inline Opened& to_mock(ibv_context* context) { return static_cast<Opened&>(*verbs_get_ctx(context)); }
inline Pd& to_mock(ibv_pd* pd) { return static_cast<Pd&>(*pd); }
inline Mr& to_mock(ibv_mr* mr) { return static_cast<Mr&>(*mr); }
inline Mw& to_mock(ibv_mw* mw) { return static_cast<Mw&>(*mw); }
inline Ah& to_mock(ibv_ah* ah) { return static_cast<Ah&>(*ah); }
inline Channel& to_mock(ibv_comp_channel* channel) { return static_cast<Channel&>(*channel); }
inline Cq& to_mock(ibv_cq* cq) { return static_cast<Cq&>(*cq); }
inline Srq& to_mock(ibv_srq* srq) { return static_cast<Srq&>(*srq); }
inline Qp& to_mock(ibv_qp* qp) { return static_cast<Qp&>(*qp); }

template <class Handle, class Body>
int control(Verb verb, Handle* handle, Body body) noexcept {
  Call call(verb, to_mock(handle));
  return mock::control<Opened>(call, to_mock(handle), body);
}

template <class Handle, class Body>
auto create(Verb verb, Handle* handle, Body body) noexcept {
  return mock::create<Opened>(verb, to_mock(handle), body);
}

}  // namespace cqpoll::mock::verbs
