#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "mock_verbs/fabric/launch_state.h"

namespace cqpoll::mock {

struct Launch {
  std::vector<std::string> command;
  std::filesystem::path library_directory;  // This folder holds the mock's libibverbs.so.1.
  std::string fabric_name;                  // If the name is empty, the fabric is private.
  std::optional<std::string> machine_file;
  std::string vendor;  // If this is not empty, it names the profile of the machine's devices.
  bool preloads = true;
  bool requires_device = false;  // The launch fails unless some process opens a device.
  Settings settings;
  std::vector<std::string> faults;
};

// Runs the command on a mock fabric, forwards signals to the command, and returns its wait status. If the command
// succeeded but strict mode found a misuse, or no required device was opened, returns the wait status of exit(1)
// instead. The calling process must have only one thread. Throws std::system_error if the launch cannot be set up.
int run(const Launch& launch);

// Ends this process in the way that `wait_status` describes, so that the parent sees the same result as if it had run
// the command directly.
[[noreturn]] void exit_like(int wait_status);

}  // namespace cqpoll::mock
