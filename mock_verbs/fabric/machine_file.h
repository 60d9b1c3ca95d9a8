#pragma once

#include <string>
#include <string_view>

#include "mock_verbs/fabric/machine.h"

// The text that describes a machine; docs/mock-machines.md gives its form. Both throw EINVAL, naming the line.
namespace cqpoll::mock {

Machine parse_machine(std::string_view text);
Machine read_machine_file(const std::string& path);

}  // namespace cqpoll::mock
