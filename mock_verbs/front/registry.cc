#include "mock_verbs/front/registry.h"

#include <pthread.h>

#include <cstdlib>
#include <mutex>
#include <string>
#include <utility>

#include "mock_verbs/fabric/fault_injection.h"
#include "mock_verbs/fabric/text.h"

namespace cqpoll::mock {
namespace {

struct Registry {
  std::mutex mutex;
  std::string locator;
  std::shared_ptr<Fabric> fabric;
  std::array<ListedDevice*, kMaxDevices> devices{};
  std::vector<std::weak_ptr<Node>> nodes;
  std::vector<std::shared_ptr<void>> kept;
  Api api = Api::verbs;  // The API of the device that was opened last.
  bool has_exit_hook = false;
};

// The registry is never destroyed, because programs make verbs calls from their own exit handlers.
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

// This runs after the program's own exit handlers and static destructors, which may still destroy objects.
[[gnu::destructor]] void warn_of_leaks() {
  const std::lock_guard lock(registry().mutex);
  for (const std::weak_ptr<Node>& known : registry().nodes) {
    const std::shared_ptr<Node> node = known.lock();
    if (!node || node->is_inherited()) continue;
    std::vector<std::string> leaks;
    for (std::size_t kind = 0; kind < kObjectNames.size(); ++kind) {
      const std::uint32_t count = node->fabric().slot(node->slot()).live_objects[kind].load();
      if (count != 0) {
        leaks.push_back(std::to_string(count) + " " + name_of(static_cast<Object>(kind), registry().api));
      }
    }
    if (leaks.empty()) continue;
    node->fabric().launch_state().warn("the process exits with objects that it never destroyed, which is legal: " +
                                       listed(leaks));
  }
}

void follow_the_environment(Registry& state) {
  const char* locator = std::getenv(kFabricVariable);
  if (locator == nullptr) refuse(ENODEV, "no fabric to join; start the program with `cqpoll mock -- COMMAND`");
  if (state.locator == locator) return;
  state.fabric = Fabric::open(locator);
  state.locator = locator;
  state.devices = {};
}

}  // namespace

std::shared_ptr<Fabric> current_fabric() {
  const std::lock_guard lock(registry().mutex);
  follow_the_environment(registry());
  return registry().fabric;
}

std::vector<ListedDevice*> current_devices(Api api, std::shared_ptr<ListedDevice> (*make)(const DeviceSpec&,
                                                                                          std::uint32_t index)) {
  Registry& state = registry();
  const std::lock_guard lock(state.mutex);
  follow_the_environment(state);
  advance_outages(*state.fabric);

  std::vector<ListedDevice*> present;
  for (std::uint32_t index = 0; index < state.fabric->machine().device_count; ++index) {
    const DeviceSpec& spec = state.fabric->machine().devices[index];
    if (spec.api != api) continue;
    if (state.fabric->link_state().devices[index].removed.is_active()) {
      const bool is_freed = spec.quirks.frees_removed_devices && state.devices[index] != nullptr;
      if (is_freed) std::exchange(state.devices[index], nullptr)->is_freed.store(true);
      continue;
    }
    if (state.devices[index] == nullptr) {
      const std::shared_ptr<ListedDevice> device = make(spec, index);
      device->fabric = state.fabric;
      device->index = index;
      state.kept.push_back(device);
      state.devices[index] = device.get();
    }
    present.push_back(state.devices[index]);
  }
  return present;
}

std::shared_ptr<Node> node_for(const ListedDevice& device) {
  Registry& state = registry();
  const std::lock_guard lock(state.mutex);
  std::shared_ptr<Fabric> fabric = device.fabric.lock();
  if (!fabric) refuse(ENODEV, "the device's fabric is gone");
  state.api = fabric->machine().devices[device.index].api;
  if (has_exit_hook(*fabric, false) && !state.has_exit_hook) {
    state.has_exit_hook = true;
    std::atexit(run_exit_hook);
  }
  std::erase_if(state.nodes, [](const std::weak_ptr<Node>& node) { return node.expired(); });
  for (const std::weak_ptr<Node>& known : state.nodes) {
    std::shared_ptr<Node> node = known.lock();
    if (node && &node->fabric() == fabric.get() && !node->is_inherited()) return node;
  }
  auto node = std::make_shared<Node>(std::move(fabric));
  state.nodes.emplace_back(node);
  return node;
}

void leak(std::shared_ptr<void> closed) {
  const std::lock_guard lock(registry().mutex);
  registry().kept.push_back(std::move(closed));
}

bool provider_has_exited() { return exit_hook_has_run.load(); }

}  // namespace cqpoll::mock
