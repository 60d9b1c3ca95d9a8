#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <list>
#include <memory>
#include <optional>
#include <string>

#include "mock_verbs/engine/context.h"
#include "mock_verbs/engine/queue_pair.h"

// The header's macros of these names call the functions that this library defines.
#undef ibv_query_port
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

// The objects that programs hold: the public structure of libibverbs, with the engine's object behind it.
namespace cqpoll::mock::verbs {

// What an entry of a completion or work queue counts against a cap on locked memory.
inline constexpr std::uint64_t kLockedBytesPerEntry = 64;

struct Device : ibv_device {
  std::array<std::byte, 128> provider{};  // zeros, where vendor libraries look for their own data
  std::weak_ptr<Fabric> fabric;
  std::uint32_t index = 0;
};

// In strict mode an object's memory outlives it, so that a later use can be recognised and named.
struct Tracked {
  std::string name;  // such as "QP 0x10000"
  std::atomic<bool> destroyed{false};
};

template <class Type, Object kind>
struct Placed : Tracked {
  static constexpr Object kKind = kind;
  typename std::list<Type>::iterator place;
  std::size_t users = 0;  // other objects, which must be destroyed first
  std::uint64_t locked_bytes = 0;
};

// A context owns what was made on it, and destroys what is left when it closes, as the kernel does.
// The control lock guards it.
template <class Type>
class Owned {
 public:
  std::size_t size() const { return objects_.size(); }
  auto begin() { return objects_.begin(); }
  auto end() { return objects_.end(); }

  // Keeps the object only if `build(object)` does not throw. `locked_bytes` is what a real device would pin for it.
  template <class Build>
  Type* add(Node& node, std::uint64_t locked_bytes, Build build) {
    std::list<Type> added(1);
    Type& object = added.front();
    object.name = std::string(kObjectNames[kIndex]) + " " + std::to_string(node.new_number());
    object.place = added.begin();
    object.locked_bytes = locked_bytes;
    node.lock_memory(locked_bytes);
    try {
      build(object);
    } catch (...) {
      node.unlock_memory(locked_bytes);
      throw;
    }
    objects_.splice(objects_.end(), added);
    ++node.fabric().slot(node.slot()).live_objects[kIndex];
    return &object;
  }

  void remove(Node& node, Type& object) {
    node.unlock_memory(object.locked_bytes);
    --node.fabric().slot(node.slot()).live_objects[kIndex];
    object.destroyed.store(true);
    remains_.splice(remains_.end(), objects_, object.place);
    if (!node.fabric().settings().strict) remains_.clear();
  }

  template <class Destroy>
  void remove_all(Node& node, Destroy destroy) {
    while (!objects_.empty()) {
      destroy(objects_.front());
      remove(node, objects_.front());
    }
  }

 private:
  static constexpr auto kIndex = static_cast<std::size_t>(Type::kKind);

  std::list<Type> objects_;
  std::list<Type> remains_;
};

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

struct Opened : verbs_context, Tracked {
  Node& node() { return engine->node(); }

  bool watched = false;
  std::optional<Context> engine;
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

// Each fills in the calls that the header makes through the context.
void install_data_path(ibv_context_ops& ops);
void install_watched_data_path(ibv_context_ops& ops);

}  // namespace cqpoll::mock::verbs
