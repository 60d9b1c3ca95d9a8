#include "mock_verbs/verbs/registry.h"

#include <pthread.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <string>

namespace cqpoll::mock::verbs {
namespace {

struct Registry {
  std::mutex mutex;
  std::string locator;
  std::shared_ptr<Fabric> fabric;
  std::vector<Device*> devices;
  std::deque<Device> every_device;
  std::vector<std::weak_ptr<Node>> nodes;
};

// Never destroyed: programs make verbs calls from their own exit handlers.
Registry& registry() {
  static Registry* const instance = [] {
    ::pthread_atfork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); },
                     [] { registry().mutex.unlock(); });
    return new Registry;
  }();
  return *instance;
}

void describe(Device& device, const std::shared_ptr<Fabric>& fabric, std::uint32_t index) {
  device.fabric = fabric;
  device.index = index;
  device.node_type = IBV_NODE_CA;
  device.transport_type = IBV_TRANSPORT_IB;
  std::snprintf(device.name, sizeof(device.name), "%s", fabric->header().machine.devices[index].name.data());
  std::snprintf(device.dev_name, sizeof(device.dev_name), "uverbs%u", index);
}

}  // namespace

std::vector<Device*> current_devices() {
  Registry& state = registry();
  const std::lock_guard lock(state.mutex);
  const char* locator = std::getenv(kFabricVariable);
  if (locator == nullptr) refuse(ENODEV, "no fabric to join; start the program with `cqpoll mock -- COMMAND`");
  if (state.locator != locator) {
    state.fabric = Fabric::open(locator);
    state.locator = locator;
    state.devices.clear();
    for (std::uint32_t index = 0; index < state.fabric->header().machine.device_count; ++index) {
      describe(state.every_device.emplace_back(), state.fabric, index);
      state.devices.push_back(&state.every_device.back());
    }
  }
  return state.devices;
}

std::shared_ptr<Node> node_for(const Device& device) {
  Registry& state = registry();
  const std::lock_guard lock(state.mutex);
  std::shared_ptr<Fabric> fabric = device.fabric.lock();
  if (!fabric) refuse(ENODEV, "the device's fabric is gone");
  std::erase_if(state.nodes, [](const std::weak_ptr<Node>& node) { return node.expired(); });
  for (const std::weak_ptr<Node>& known : state.nodes) {
    std::shared_ptr<Node> node = known.lock();
    if (node && &node->fabric() == fabric.get() && !node->is_inherited()) return node;
  }
  auto node = std::make_shared<Node>(std::move(fabric));
  state.nodes.emplace_back(node);
  return node;
}

}  // namespace cqpoll::mock::verbs
