#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstddef>
#include <list>
#include <memory>
#include <optional>

#include "mock_verbs/engine/context.h"
#include "mock_verbs/engine/queue_pair.h"

// The header's macros of these names call the functions that this library defines.
#undef ibv_query_port
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

// The objects that programs hold: the public structure of libibverbs, with the engine's object behind it.
namespace cqpoll::mock::verbs {

struct Device : ibv_device {
  std::array<std::byte, 128> provider{};  // zeros, where vendor libraries look for their own data
  std::weak_ptr<Fabric> fabric;
  std::uint32_t index = 0;
};

// A context owns what was made on it, and destroys what is left when it closes, as the kernel does.
template <class Object>
class Owned {
 public:
  std::size_t size() const { return objects_.size(); }
  auto begin() { return objects_.begin(); }
  auto end() { return objects_.end(); }

  // Keeps the object only if `build(object)` does not throw.
  template <class Build>
  Object* add(Build build) {
    std::list<Object> added(1);
    added.front().place = added.begin();
    build(added.front());
    objects_.splice(objects_.end(), added);
    return &objects_.back();
  }
  void remove(Object& object) { objects_.erase(object.place); }

 private:
  std::list<Object> objects_;
};

template <class Object>
struct Placed {
  typename std::list<Object>::iterator place;
  std::size_t users = 0;  // other objects, which must be destroyed first
};

struct Pd : ibv_pd, Placed<Pd> {};
struct Mr : ibv_mr, Placed<Mr> {};

struct Channel : ibv_comp_channel, Placed<Channel> {
  std::optional<EventQueue> engine;
};

struct Cq : ibv_cq, Placed<Cq> {
  std::optional<CompletionQueue> engine;
};

struct Srq : ibv_srq, Placed<Srq> {
  std::optional<ReceiveQueue> engine;
};

struct Qp : ibv_qp, Placed<Qp> {
  bool signal_all = false;
  std::optional<QueuePair> engine;
};

struct Opened : verbs_context {
  std::optional<Context> engine;
  Owned<Pd> pds;
  Owned<Mr> mrs;
  Owned<Channel> channels;
  Owned<Cq> cqs;
  Owned<Srq> srqs;
  Owned<Qp> qps;
};

inline Opened& own(ibv_context* context) { return static_cast<Opened&>(*verbs_get_ctx(context)); }
inline Pd& own(ibv_pd* pd) { return static_cast<Pd&>(*pd); }
inline Mr& own(ibv_mr* mr) { return static_cast<Mr&>(*mr); }
inline Channel& own(ibv_comp_channel* channel) { return static_cast<Channel&>(*channel); }
inline Cq& own(ibv_cq* cq) { return static_cast<Cq&>(*cq); }
inline Srq& own(ibv_srq* srq) { return static_cast<Srq&>(*srq); }
inline Qp& own(ibv_qp* qp) { return static_cast<Qp&>(*qp); }

// Fills in the calls that the header makes through the context.
void install_data_path(ibv_context_ops& ops);

}  // namespace cqpoll::mock::verbs
