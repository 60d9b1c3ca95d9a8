#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "mock_verbs/fabric/launch_state.h"

namespace cqpoll::mock {

struct Launch {
  std::vector<std::string> command;
  std::filesystem::path library_directory;  // holds the mock's libibverbs.so.1
  std::string fabric_name;                  // empty: a private fabric
  std::optional<std::string> machine_file;
  bool shows_device_nodes = true;
  Settings settings;
  std::vector<std::string> faults;
};

// Runs the command on a mock fabric, passes signals on to it, and returns its wait status, or that of exit(1) if it
// succeeded but strict mode found misuse.
// Call it from a process with one thread. Throws std::system_error if the launch cannot be set up.
int run(const Launch& launch);

// Ends this process in the way that `wait_status` describes, so that a caller cannot tell it from the command.
[[noreturn]] void exit_like(int wait_status);

}  // namespace cqpoll::mock
