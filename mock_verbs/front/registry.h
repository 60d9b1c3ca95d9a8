#pragma once

#include <memory>
#include <vector>

#include "mock_verbs/engine/node.h"

// Keeps track of the fabric that this process is on, and of the process's nodes. Any thread may call these functions.
namespace cqpoll::mock {

// The fields that a front end's device has in addition to its library's public structure. The registry owns the device,
// which stays valid for the life of the process.
struct ListedDevice {
  std::weak_ptr<Fabric> fabric;
  std::uint32_t index = 0;
  std::atomic<bool> is_freed{false};  // The real library would have freed this record, as its device has been removed.
};

// Returns the fabric that the environment names at present. Throws if the environment names none.
std::shared_ptr<Fabric> current_fabric();

// Returns the current fabric's devices for `api`, except for removed devices. `make` creates a device's object the
// first time that the device is listed.
std::vector<ListedDevice*> current_devices(Api api, std::shared_ptr<ListedDevice> (*make)(const DeviceSpec&,
                                                                                          std::uint32_t index));

// Returns this process's node on the device's fabric, and creates the node if necessary.
std::shared_ptr<Node> node_for(const ListedDevice& device);

// Keeps the memory of a closed context for ever, so that strict mode can recognise a later use of the context.
void leak(std::shared_ptr<void> closed);

// Returns whether the exit handler of the `exithook` fault has run.
bool provider_has_exited();

}  // namespace cqpoll::mock
