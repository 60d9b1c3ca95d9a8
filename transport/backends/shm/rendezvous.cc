#include "transport/backends/shm/rendezvous.h"

#include <sys/stat.h>
#include <sys/un.h>

#include <algorithm>
#include <filesystem>

#include "runtime/log.h"
#include "runtime/system.h"
#include "transport/wire/packet.h"

namespace cqpoll::detail {
namespace {

constexpr std::string_view kSocketPrefix = "cqpoll-shm-";
constexpr int kBacklog = 16;

// A path that begins with a zero byte is an abstract name, which is in no directory.
std::string socket_path(const std::string& directory, std::uint64_t name) {
  return (directory.empty() ? std::string(1, '\0') : directory + "/").append(kSocketPrefix) + std::to_string(name);
}

// Calls bind() or connect(). The path must fit.
bool call_with_path(int (*call)(int, const sockaddr*, socklen_t), const UninheritedFd& socket,
                    const std::string& path) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const std::size_t length = offsetof(sockaddr_un, sun_path) + path.copy(address.sun_path, sizeof(address.sun_path));
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&address), static_cast<socklen_t>(length)) == 0;
}

UninheritedFd make_unix_socket() {
  UninheritedFd socket([] { return ::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
  if (!socket) throw system_failure("cannot make a Unix socket");
  return socket;
}

ucred checked_peer_of(const UninheritedFd& socket, const ShmSettings& settings) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  if (::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) throw system_failure("SO_PEERCRED");
  if (peer.uid == ::geteuid() || std::ranges::count(settings.users, peer.uid) != 0) return peer;
  throw Error(Errc::refused, "user " + std::to_string(::geteuid()) + " shares no memory with user " +
                                 std::to_string(peer.uid) + "; list the other user in --urma_shm_users on each side");
}

// A message with the terms and one descriptor. Each descriptor travels alone, so that it can become an UninheritedFd
// before a fork.
struct FileMessage {
  FileMessage() = default;
  FileMessage(const FileMessage&) = delete;

  Handover::Terms terms;
  iovec data{&terms, sizeof(terms)};
  alignas(cmsghdr) std::array<std::byte, CMSG_LEN(sizeof(int))> control{};
  msghdr header{.msg_iov = &data, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = control.size()};
};

// The result is empty if no such message has come.
UninheritedFd receive_file(const UninheritedFd& socket, Handover::Terms& terms) {
  FileMessage message;
  UninheritedFd file([&] {
    const bool has_come = ::recvmsg(socket.get(), &message.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC) >= 0;
    const auto control = load<cmsghdr>(message.control.data());
    const bool has_file = has_come && control.cmsg_type == SCM_RIGHTS && control.cmsg_len == message.control.size();
    return has_file ? load<int>(&message.control[CMSG_LEN(0)]) : -1;
  });
  terms = message.terms;
  return file;
}

// A socket that has only just been bound refuses connections too.
bool is_abandoned_socket(const std::filesystem::directory_entry& entry) {
  constexpr std::chrono::seconds kLeastAge{2};
  std::error_code gone;
  return entry.path().filename().native().starts_with(kSocketPrefix) && entry.is_socket(gone) &&
         entry.last_write_time(gone) < std::filesystem::file_time_type::clock::now() - kLeastAge &&
         !call_with_path(::connect, make_unix_socket(), entry.path()) && errno == ECONNREFUSED;
}

}  // namespace

ShmAddress ShmAddress::parse(std::string_view bytes) {
  if (bytes.size() < sizeof(ShmAddress)) throw Error(Errc::protocol_error, "the peer's shm address is too short");
  return load<ShmAddress>(bytes.data());
}

void prepare_socket_directory(const std::string& directory) {
  const std::string name = "the shm directory " + in_quotes(directory);
  const std::size_t longest = sizeof(sockaddr_un::sun_path) - socket_path("/", UINT64_MAX).size();
  if (directory.size() > longest) {
    throw Error(Errc::invalid_option,
                name + " is too long for a socket's path; it may have " + std::to_string(longest) + " bytes");
  }
  std::error_code error;
  std::filesystem::directory_iterator entries(directory, error);
  if (!error && ::faccessat(AT_FDCWD, directory.c_str(), W_OK | X_OK, AT_EACCESS) != 0) {
    error.assign(errno, std::generic_category());
  }
  if (error) {
    throw Error(Errc::invalid_option, name + " cannot be used: " + error.message() +
                                          "; give --urma_shm_directory a directory that both sides may write to");
  }
  for (; entries != std::filesystem::directory_iterator(); entries.increment(error)) {
    if (is_abandoned_socket(*entries)) ::unlink(entries->path().c_str());
  }
}

// The socket's mode lets every user connect, because the settings decide who is served.
RendezvousListener::RendezvousListener(const ShmSettings& settings, const ShmAddress& address)
    : settings_(settings),
      address_(address),
      path_(socket_path(settings.directory, address.socket_name)),
      socket_(make_unix_socket()) {
  if (!call_with_path(::bind, socket_, path_)) throw system_failure("cannot bind a Unix socket");
  if (address.is_in_directory != 0) ::fchmodat(AT_FDCWD, path_.c_str(), 0666, AT_SYMLINK_NOFOLLOW);
  ::listen(socket_.get(), kBacklog);  // if this fails, so does the server's connect()
}

RendezvousListener::~RendezvousListener() {
  if (address_.is_in_directory != 0 && !generation_.is_inherited()) ::unlink(path_.c_str());
}

// Others may have connected before the server.
Handover RendezvousListener::receive() const {
  for (int left = kBacklog + 1; left > 0; --left) {
    const UninheritedFd socket([this] { return ::accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC); });
    if (!socket && errno == EAGAIN) break;
    if (!socket) throw system_failure("cannot accept on a Unix socket");
    Handover handover;
    for (UninheritedFd& file : handover.files) file = receive_file(socket, handover.terms);
    if (handover.terms.token != address_.token) continue;
    handover.server = checked_peer_of(socket, settings_);
    if (std::ranges::all_of(handover.files, &UninheritedFd::operator bool)) return handover;
    throw system_failure("cannot receive the shared memory", EMFILE);
  }
  throw Error(Errc::refused, "the server has sent no shared memory");
}

RendezvousConnection::RendezvousConnection(const ShmSettings& settings, const ShmAddress& client)
    : socket_(make_unix_socket()) {
  if (client.is_in_directory != 0 && settings.directory.empty()) {
    throw Error(Errc::refused, "only the client has a --urma_shm_directory; give the server that directory too");
  }
  const std::string path = socket_path(client.is_in_directory != 0 ? settings.directory : "", client.socket_name);
  if (!call_with_path(::connect, socket_, path)) {
    if (errno != ECONNREFUSED && errno != ENOENT) throw system_failure("cannot reach the client's Unix socket");
    throw Error(Errc::refused,
                "the client is on another host, or in another container; two containers need a --urma_shm_directory "
                "that they share");
  }
  client_ = checked_peer_of(socket_, settings);
}

void RendezvousConnection::send(const Handover::Terms& terms, const std::array<int, Handover::kFiles>& files) const {
  for (const int file : files) {
    FileMessage message;
    message.terms = terms;
    store(message.control.data(),
          cmsghdr{.cmsg_len = CMSG_LEN(sizeof(file)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS});
    store(&message.control[CMSG_LEN(0)], file);
    if (::sendmsg(socket_.get(), &message.header, MSG_NOSIGNAL) < 0) {
      throw system_failure("cannot send the shared memory");
    }
  }
}

}  // namespace cqpoll::detail
