#pragma once

#include <sys/types.h>

#include <cstddef>
#include <memory>
#include <string>

#include "mock_verbs/fabric/descriptor.h"

namespace cqpoll::mock {

struct Unmap {
  std::size_t bytes = 0;
  void operator()(void* address) const;
};
using Mapping = std::unique_ptr<void, Unmap>;

// A sparse anonymous file. The file has no name in any file system, so it disappears with the last process that holds
// it, however that process ends.
class SharedFile {
 public:
  static SharedFile create(const char* name, off_t bytes);
  static SharedFile open(const std::string& locator, off_t bytes);
  explicit SharedFile(Descriptor file) : file_(std::move(file)) {}

  int descriptor() const { return file_.get(); }
  ino_t inode() const;
  // Returns the text that a descendant of this process passes to open().
  std::string locator() const;

  Mapping map(off_t offset, std::size_t bytes) const;
  // Returns the range's memory to the kernel. The range reads as zeros afterwards.
  void wipe(off_t offset, off_t bytes) const;

 private:
  Descriptor file_;
};

}  // namespace cqpoll::mock
