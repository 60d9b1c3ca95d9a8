#pragma once

#include <filesystem>

#include "mock_verbs/fabric/fabric.h"

// The part of sysfs that describes a fabric's verbs devices. It is a tree of ordinary files, which the interposer puts
// in place of the host's. Any thread of any process of the launch may call these functions.
namespace cqpoll::mock {

// The folder that stands for "/", inside the launch's temporary folder. The path is empty if the launch has none.
std::filesystem::path sysfs_root(const Fabric& fabric);

// Makes the tree if it is not there yet, and brings the ports' states and counters up to date. A process that has
// changed its user cannot write to the tree, and reads what others have written. Returns whether there is a tree.
bool update_sysfs(const Fabric& fabric);

}  // namespace cqpoll::mock
