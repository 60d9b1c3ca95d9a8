#pragma once

#include <filesystem>

#include "mock_verbs/fabric/descriptor.h"

namespace cqpoll::mock {

// A folder that is removed when this object or this process ends, even by SIGKILL. A small process in a session of its
// own waits for that moment. It is no child of this process, so the command stays the launcher's only child.
class TemporaryFolder {
 public:
  // This forks, so any other thread must be waiting. Throws std::system_error.
  TemporaryFolder();
  // Returns when the folder is gone.
  ~TemporaryFolder();

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
  Descriptor to_remover_;
};

}  // namespace cqpoll::mock
