#pragma once

#include <string>
#include <string_view>

#include "mock_verbs/fabric/machine.h"

// Reads machine files, as docs/mock-machines.md describes them. Unless `vendor` is empty, its profile applies to each
// device of its API that names no vendor. For a bad file, these functions throw EINVAL with the line and the remedy.
namespace cqpoll::mock {

Machine parse_machine(std::string_view text, std::string_view vendor);
Machine read_machine_file(const std::string& path, std::string_view vendor);

// Returns a machine with two devices: mock0, which has one active RoCE port, and mockub0, which is for URMA.
Machine default_machine(std::string_view vendor);
// Returns a machine with the devices that one host of that vendor has, under their usual names.
Machine machine_of_vendor(std::string_view vendor);

}  // namespace cqpoll::mock
