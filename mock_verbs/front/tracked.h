#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <optional>
#include <string>

#include "mock_verbs/engine/context.h"
#include "mock_verbs/engine/node.h"
#include "mock_verbs/front/registry.h"

// What the objects of every front end have beside their library's public structure.
namespace cqpoll::mock {

// What an entry of a completion or work queue counts against a cap on locked memory.
inline constexpr std::uint64_t kLockedBytesPerEntry = 64;

struct OpenDevice;

// In strict mode an object's memory outlives it, so that a later use can be recognised and named.
struct Tracked {
  std::string name;  // such as "QP 0x10000"
  std::atomic<bool> destroyed{false};
  OpenDevice* open_device = nullptr;
};

// What a context of any dialect is.
struct OpenDevice : Tracked {
  void open(const ListedDevice& device, const char* device_name);
  // Once nothing is left on it, and without the control lock.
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
  std::size_t users = 0;  // other objects, which must be destroyed first
  std::uint64_t locked_bytes = 0;
};

template <class Type, Object kind>
struct TrackedObject : Tracked, ListMember<Type, kind> {};

// A context owns what was made on it. The control lock guards it.
template <class Type>
class ObjectList {
 public:
  std::size_t size() const { return objects_.size(); }
  auto begin() { return objects_.begin(); }
  auto end() { return objects_.end(); }

  // Keeps the object only if `build(object)` does not throw. `locked_bytes` is what a real device would pin for it.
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

  // Like a device, this has both amounts locked while `rebuild()` runs.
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

  // Keeps its memory.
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
