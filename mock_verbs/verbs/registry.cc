#include "mock_verbs/verbs/registry.h"

#include <pthread.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <string>

#include "mock_verbs/fabric/mischief.h"
#include "mock_verbs/fabric/text.h"

namespace cqpoll::mock::verbs {
namespace {

struct Registry {
  std::mutex mutex;
  std::string locator;
  std::shared_ptr<Fabric> fabric;
  std::vector<Device*> devices;
  std::deque<Device> every_device;
  std::vector<std::weak_ptr<Node>> nodes;
  std::vector<std::unique_ptr<Opened>> closed;
  bool has_exit_hook = false;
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

std::atomic<bool> exit_hook_has_run{false};

void run_exit_hook() {
  const std::lock_guard lock(registry().mutex);
  exit_hook_has_run.store(has_exit_hook(*registry().fabric, true));
}

// After the program's own exit handlers and static destructors, which may still destroy things.
[[gnu::destructor]] void warn_of_leaks() {
  const std::lock_guard lock(registry().mutex);
  for (const std::weak_ptr<Node>& known : registry().nodes) {
    const std::shared_ptr<Node> node = known.lock();
    if (!node || node->is_inherited()) continue;
    std::vector<std::string> leaks;
    for (std::size_t kind = 0; kind < kObjectNames.size(); ++kind) {
      const std::uint32_t count = node->fabric().slot(node->slot()).live_objects[kind].load();
      if (count != 0) leaks.push_back(std::to_string(count) + " " + kObjectNames[kind]);
    }
    node->fabric().instruments().warn("the process exits with objects that it never destroyed, which is legal: " +
                                      listed(leaks));
  }
}

void describe(Device& device, const std::shared_ptr<Fabric>& fabric, std::uint32_t index) {
  device.fabric = fabric;
  device.index = index;
  device.node_type = IBV_NODE_CA;
  device.transport_type = IBV_TRANSPORT_IB;
  std::snprintf(device.name, sizeof(device.name), "%s", fabric->machine().devices[index].name.data());
  std::snprintf(device.ibdev_path, sizeof(device.ibdev_path), "%s", fabric->machine().devices[index].sysfs_path.data());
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
    for (std::uint32_t index = 0; index < state.fabric->machine().device_count; ++index) {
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
  if (has_exit_hook(*fabric, false) && !std::exchange(state.has_exit_hook, true)) std::atexit(run_exit_hook);
  std::erase_if(state.nodes, [](const std::weak_ptr<Node>& node) { return node.expired(); });
  for (const std::weak_ptr<Node>& known : state.nodes) {
    std::shared_ptr<Node> node = known.lock();
    if (node && &node->fabric() == fabric.get() && !node->is_inherited()) return node;
  }
  auto node = std::make_shared<Node>(std::move(fabric));
  state.nodes.emplace_back(node);
  return node;
}

void keep_for_ever(std::unique_ptr<Opened> closed) {
  const std::lock_guard lock(registry().mutex);
  registry().closed.push_back(std::move(closed));
}

bool provider_has_exited() { return exit_hook_has_run.load(); }

}  // namespace cqpoll::mock::verbs
