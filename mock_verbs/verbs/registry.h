#pragma once

#include <memory>
#include <vector>

#include "mock_verbs/verbs/objects.h"

// Which fabric this process is on. Any thread.
namespace cqpoll::mock::verbs {

// The devices of the fabric that the environment names now. They stay valid for the life of the process.
std::vector<Device*> current_devices();

// This process's node on the device's fabric, joining it if need be.
std::shared_ptr<Node> node_for(const Device& device);

// Keeps a closed context's memory, so that strict mode can recognise its use.
void keep_for_ever(std::unique_ptr<Opened> closed);

// Whether the exit handler that the `exithook` fault asks for has run.
bool provider_has_exited();

}  // namespace cqpoll::mock::verbs
