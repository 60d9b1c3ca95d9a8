#pragma once

#include <array>
#include <climits>
#include <cstddef>

namespace cqpoll::mock {

// A quick test, which is safe in a signal handler. If it is false, the path is the host's.
bool may_be_redirected(const char* path);

// The path that the kernel gets in place of one in /sys or /dev/infiniband.
class Redirection {
 public:
  explicit Redirection(const char* path);

  const char* path() const { return path_; }
  // Turns a path that leads into the mock's tree into the path that the program expects, in place.
  void restore(char* result) const;

 private:
  const char* path_;
  std::size_t root_length_ = 0;
  std::array<char, PATH_MAX> buffer_{};
};

}  // namespace cqpoll::mock
