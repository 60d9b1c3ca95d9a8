#pragma once

#include <string>
#include <string_view>

#include "mock_verbs/fabric/machine.h"

// Parses the text that describes a machine, whose format is in docs/mock-machines.md. For bad input, both functions
// throw EINVAL with a message that names the line.
namespace cqpoll::mock {

Machine parse_machine(std::string_view text);
Machine read_machine_file(const std::string& path);

}  // namespace cqpoll::mock
