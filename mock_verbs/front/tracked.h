#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <optional>
#include <string>

#include "mock_verbs/engine/context.h"
#include "mock_verbs/engine/node.h"
#include "mock_verbs/front/registry.h"

// The bookkeeping that every front end adds to the public structures of its library.
namespace cqpoll::mock {

// Each entry of a completion queue or a work queue counts this many bytes against a cap on locked memory.
inline constexpr std::uint64_t kLockedBytesPerEntry = 64;

struct OpenDevice;

// The base of every object that a program holds. In strict mode a destroyed object keeps its memory, so that a later
// use can be recognised and the object named.
struct Tracked {
  std::string name;  // The name appears in traces and reports, for example "QP 0x10000".
  std::atomic<bool> destroyed{false};
  OpenDevice* open_device = nullptr;
};

// The part of an opened context that is the same for verbs and URMA.
struct OpenDevice : Tracked {
  void open(const ListedDevice& device, const char* device_name);
  // Call this after every object on the context has been destroyed, and without the control lock.
  void close();
  Node& node() { return *node_; }

  std::weak_ptr<Fabric> fabric;
  Api api = Api::verbs;
  bool instrumented = false;
  std::optional<Context> engine;

 private:
  Node* node_ = nullptr;  // `engine` keeps the node alive.
};

template <class Type, Object kind>
struct ListMember {
  static constexpr Object kKind = kind;
  typename std::list<Type>::iterator position;
  std::size_t users = 0;  // The number of other objects that use this object, and so must be destroyed first.
  std::uint64_t locked_bytes = 0;
};

template <class Type, Object kind>
struct TrackedObject : Tracked, ListMember<Type, kind> {};

// Owns the objects of one type that were created on a context. The control lock guards the list.
template <class Type>
class ObjectList {
 public:
  std::size_t size() const { return objects_.size(); }
  auto begin() { return objects_.begin(); }
  auto end() { return objects_.end(); }

  // Creates an object, and keeps it only if `build(object)` does not throw. `locked_bytes` is the memory that a real
  // device would pin for the object.
  template <class Build>
  Type* add(OpenDevice& open_device, std::uint64_t locked_bytes, Build build) {
    Node& node = open_device.node();
    std::list<Type> added(1);
    Type& object = added.front();
    object.name = name_of(Type::kKind, open_device.api) + " " + std::to_string(node.new_number());
    object.open_device = &open_device;
    object.position = added.begin();
    object.locked_bytes = locked_bytes;
    with_locked(node, locked_bytes, [&] { build(object); });
    objects_.splice(objects_.end(), added);
    ++node.fabric().slot(node.slot()).live_objects[kIndex];
    return &object;
  }

  // Changes the object's locked memory. As on a real device, both the old and the new amount are locked while
  // `rebuild()` runs.
  template <class Rebuild>
  void change(Node& node, Type& object, std::uint64_t locked_bytes, Rebuild rebuild) {
    with_locked(node, locked_bytes, rebuild);
    node.unlock_memory(object.locked_bytes);
    object.locked_bytes = locked_bytes;
  }

  void remove(Node& node, Type& object) {
    retire(node, object);
    if (!node.fabric().settings().strict) destroyed_.erase(object.position);
  }

  // Marks the object as destroyed, but keeps its memory.
  void retire(Node& node, Type& object) {
    node.unlock_memory(object.locked_bytes);
    --node.fabric().slot(node.slot()).live_objects[kIndex];
    object.destroyed.store(true);
    destroyed_.splice(destroyed_.end(), objects_, object.position);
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

  template <class Step>
  static void with_locked(Node& node, std::uint64_t bytes, Step step) {
    node.lock_memory(bytes);
    try {
      step();
    } catch (...) {
      node.unlock_memory(bytes);
      throw;
    }
  }

  std::list<Type> objects_;
  std::list<Type> destroyed_;
};

}  // namespace cqpoll::mock
