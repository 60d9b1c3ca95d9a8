#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <system_error>
#include <utility>

#include "cqpoll/error.h"

namespace cqpoll::detail {

// Makes an error such as "`what`: No such file or directory". If the descriptor limit was reached, it adds the remedy.
inline Error system_failure(const std::string& what, int error = errno) {
  const std::error_code code(error, std::generic_category());
  return {code, what + ": " + code.message() + (error == EMFILE ? "; raise `ulimit -n`" : "")};
}

inline void make_nonblocking(int fd) {
  if (::fcntl(fd, F_SETFL, ::fcntl(fd, F_GETFL) | O_NONBLOCK) != 0) throw system_failure("fcntl");
}

class UniqueFd {
 public:
  UniqueFd() = default;
  explicit UniqueFd(int fd) : fd_(fd) {}
  // `fd` is the result of the system call named `call`. Throws Error if that call failed.
  UniqueFd(int fd, const char* call) : fd_(fd) {
    if (const int error = errno; fd < 0) throw system_failure(call, error);
  }
  UniqueFd(UniqueFd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  UniqueFd& operator=(UniqueFd other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~UniqueFd() {
    if (fd_ >= 0) ::close(fd_);
  }

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

}  // namespace cqpoll::detail
