#pragma once

#include <arpa/inet.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <string>

namespace cqpoll::test {

// A blocking socket on the loopback address.
class Socket {
 public:
  // Connects to `address`, or, without one, listens.
  explicit Socket(const std::string& address = ":0") {
    const auto port = static_cast<std::uint16_t>(std::stoi(address.substr(address.rfind(':') + 1)));
    sockaddr_in place{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}};
    auto* generic = reinterpret_cast<sockaddr*>(&place);
    socklen_t size = sizeof(place);
    EXPECT_EQ(port != 0 ? ::connect(fd_, generic, size) : ::bind(fd_, generic, size) + ::listen(fd_, 1), 0);
    ::getsockname(fd_, generic, &size);
    address_ = "127.0.0.1:" + std::to_string(ntohs(place.sin_port));
  }
  ~Socket() { ::close(fd_); }

  int duplicate() const { return ::dup(fd_); }
  int accept() const { return ::accept(fd_, nullptr, nullptr); }
  const std::string& address() const { return address_; }
  void write(const std::string& bytes) const { ::send(fd_, bytes.data(), bytes.size(), MSG_NOSIGNAL); }
  std::string read(std::size_t size) const {
    std::string bytes(size, '\0');
    bytes.resize(static_cast<std::size_t>(std::max<ssize_t>(::recv(fd_, bytes.data(), size, MSG_WAITALL), 0)));
    return bytes;
  }

 private:
  const int fd_ = ::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  std::string address_;
};

}  // namespace cqpoll::test
