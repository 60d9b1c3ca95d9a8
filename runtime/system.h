#pragma once

#include <fcntl.h>
#include <poll.h>
#include <sys/epoll.h>
#include <unistd.h>

#include <array>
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

// Call this before anything that opens a descriptor. If the host has closed one of descriptors 0 to 2, the new
// descriptor would get that number, and whatever the process prints would go into it. So this opens /dev/null there.
inline void reserve_standard_descriptors() noexcept {
  std::array<pollfd, 3> standard{{{STDIN_FILENO}, {STDOUT_FILENO}, {STDERR_FILENO}}};
  ::poll(standard.data(), standard.size(), 0);
  for (const pollfd& each : standard) {
    if ((each.revents & POLLNVAL) == 0) continue;
    const int opened = ::open("/dev/null", O_RDWR);
    if (opened > STDERR_FILENO) ::close(opened);  // another thread has taken the number
  }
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
  int release() { return std::exchange(fd_, -1); }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

// Throws Error.
inline UniqueFd make_epoll() {
  reserve_standard_descriptors();
  return {::epoll_create1(EPOLL_CLOEXEC), "epoll_create"};
}

}  // namespace cqpoll::detail
