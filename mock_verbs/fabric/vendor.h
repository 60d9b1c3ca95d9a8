#pragma once

#include <string_view>

#include "mock_verbs/fabric/machine.h"

// The vendor profiles: the names, limits and quirks of real drivers. docs/mock-vendors.md gives their sources.
namespace cqpoll::mock {

// Returns a device of that vendor, under its usual name and with no ports yet. For an unknown vendor, throws EINVAL
// with a message that lists the known ones.
DeviceSpec device_of_vendor(std::string_view vendor);

}  // namespace cqpoll::mock
