#pragma once

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <stdexcept>
#include <string>
#include <system_error>
#include <utility>

namespace cqpoll::mock {

// Control paths report a failure by throwing this exception. A front end catches it and turns it into an errno.
class Refusal : public std::system_error {
 public:
  Refusal(int error, const std::string& why) : std::system_error(error, std::generic_category()), why_(why) {}
  const char* what() const noexcept override { return why_.what(); }

 private:
  std::runtime_error why_;
};

[[noreturn]] inline void refuse(int error, const std::string& why) { throw Refusal(error, why); }

// Throws the error that the failed system call `what` has left in errno.
[[noreturn]] inline void refuse_for_errno(const char* what) {
  const int error = errno;
  refuse(error, what + (": " + std::generic_category().message(error)));
}

// Unlike write(), this function is not a cancellation point. Programs cancel their threads, and posting and polling are
// not cancellation points on real hardware.
inline void write_uncancelled(int fd, const void* bytes, std::size_t size) { ::syscall(SYS_write, fd, bytes, size); }

// A Descriptor is never one of 0 to 2. In a process that has closed those, whatever it printed would go into the
// fabric.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd) : fd_(fd) {
    if (fd < 0 || fd > STDERR_FILENO) return;
    fd_ = ::fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    ::close(fd);
  }
  // Takes ownership of `fd`, the result of the system call `call`. Throws if the call failed.
  Descriptor(int fd, const char* call) : Descriptor(fd) {
    if (fd_ < 0) refuse_for_errno(call);
  }
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor() {
    if (fd_ >= 0) ::close(fd_);
  }

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

}  // namespace cqpoll::mock
