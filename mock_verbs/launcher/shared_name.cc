#include "mock_verbs/launcher/shared_name.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <chrono>
#include <cstring>
#include <thread>

namespace cqpoll::mock {
namespace {

constexpr std::size_t kLongestName = 64;
constexpr std::chrono::seconds kJoinTimeout{10};

// A one-byte message that carries two descriptors: the fabric's file and the listening socket.
struct Handover {
  using Descriptors = std::array<int, 2>;

  Handover() {
    message.msg_iov = &body;
    message.msg_iovlen = 1;
    message.msg_control = control.data();
    message.msg_controllen = control.size();
  }

  char byte = 0;
  iovec body{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(Descriptors))> control{};
  msghdr message{};
};

// An abstract socket has no file permissions, so each end checks the user id of the other end.
bool is_own_user(const Descriptor& connection) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  return ::getsockopt(connection.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == ::geteuid();
}

}  // namespace

SharedName::SharedName(const std::string& name, SharedFile& fabric) : fabric_(fabric.descriptor()) {
  if (name.size() > kLongestName) refuse(ENAMETOOLONG, "a fabric's name is at most 64 bytes");
  const std::string path = "cqpoll-mock/" + std::to_string(::geteuid()) + "/" + name;
  sockaddr_un address{AF_UNIX, {}};
  path.copy(&address.sun_path[1], path.size());
  const auto* generic = reinterpret_cast<const sockaddr*>(&address);
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + path.size());

  // Retry if the launcher that holds the name is just starting or just ending.
  const auto deadline = std::chrono::steady_clock::now() + kJoinTimeout;
  while (std::chrono::steady_clock::now() < deadline) {
    listener_ = Descriptor(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "socket");
    if (::bind(listener_.get(), generic, size) == 0 && ::listen(listener_.get(), SOMAXCONN) == 0) return;
    const Descriptor connection(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket");
    if (::connect(connection.get(), generic, size) == 0) {
      if (!is_own_user(connection)) refuse(EACCES, "another user holds the fabric name '" + name + "'; choose another");
      if (receive_from(connection, fabric)) return;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  refuse(ETIMEDOUT, "no launcher of the fabric '" + name + "' answers; continue or end it, or choose another name");
}

bool SharedName::receive_from(const Descriptor& connection, SharedFile& fabric) {
  const timeval timeout{kJoinTimeout.count(), 0};
  ::setsockopt(connection.get(), SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout));
  Handover handover;
  if (::recvmsg(connection.get(), &handover.message, MSG_CMSG_CLOEXEC) != 1) return false;
  const cmsghdr* header = CMSG_FIRSTHDR(&handover.message);
  Handover::Descriptors descriptors{};
  if (header == nullptr || header->cmsg_len != CMSG_LEN(sizeof(descriptors))) return false;
  std::memcpy(descriptors.data(), CMSG_DATA(header), sizeof(descriptors));
  listener_ = Descriptor(descriptors[1]);
  fabric = SharedFile(Descriptor(descriptors[0]));
  fabric_ = fabric.descriptor();
  return true;
}

void SharedName::serve_joining_launcher() const {
  const Descriptor connection(::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
  if (!connection || !is_own_user(connection)) return;  // Another launcher may have accepted the connection first.
  Handover handover;
  const Handover::Descriptors descriptors{fabric_, listener_.get()};
  auto* header = reinterpret_cast<cmsghdr*>(handover.control.data());
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  header->cmsg_len = CMSG_LEN(sizeof(descriptors));
  std::memcpy(CMSG_DATA(header), descriptors.data(), sizeof(descriptors));
  ::sendmsg(connection.get(), &handover.message, MSG_NOSIGNAL);
}

}  // namespace cqpoll::mock
