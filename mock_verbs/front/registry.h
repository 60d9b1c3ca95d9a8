#pragma once

#include <memory>
#include <vector>

#include "mock_verbs/engine/node.h"

// Which fabric this process is on. Any thread.
namespace cqpoll::mock {

// What a front end's device has beside its library's public structure. It stays valid for the life of the process.
struct ListedDevice {
  std::weak_ptr<Fabric> fabric;
  std::uint32_t index = 0;
};

// The one that the environment names now. Throws if there is none.
std::shared_ptr<Fabric> current_fabric();

// Its devices of that dialect, but for those that have been removed. `make` is called once for each.
std::vector<ListedDevice*> current_devices(Api api, std::shared_ptr<ListedDevice> (*make)(const DeviceSpec&,
                                                                                          std::uint32_t index));

// This process's node on the device's fabric, joining it if need be.
std::shared_ptr<Node> node_for(const ListedDevice& device);

// Keeps a closed context's memory, so that strict mode can recognise its use.
void leak(std::shared_ptr<void> closed);

// Whether the exit handler that the `exithook` fault asks for has run.
bool provider_has_exited();

}  // namespace cqpoll::mock
