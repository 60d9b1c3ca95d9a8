#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace cqpoll::mock {

struct Launch {
  std::vector<std::string> command;
  std::filesystem::path library_directory;  // holds the mock's libibverbs.so.1
  std::string fabric_name;                  // empty: a private fabric
};

// Runs the command on a mock fabric, passes signals on to it, and returns its wait status.
// Call it from a process with one thread. Throws std::system_error if the fabric cannot be set up.
int run(const Launch& launch);

// Ends this process in the way that `wait_status` describes, so that a caller cannot tell it from the command.
[[noreturn]] void exit_like(int wait_status);

}  // namespace cqpoll::mock
