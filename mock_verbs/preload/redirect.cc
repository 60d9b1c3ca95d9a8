#include "mock_verbs/preload/redirect.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "mock_verbs/preload/next.h"

// This is null in a process that has not loaded the mock, which happens only with a sanitized mock.
extern "C" [[gnu::weak]] bool cqpoll_mock_sysfs_root(char* root, std::size_t size) noexcept;

namespace cqpoll::mock {
namespace {

// The mock's tree replaces the host's paths that begin like this. That includes /sys/class/infiniband_verbs.
constexpr std::array kReplaced{"/sys/class/infiniband", "/dev/infiniband"};
// Here the mock's tree only adds to the host's.
constexpr std::array kExtended{"/sys/devices/pci", "/sys/bus/pci/devices/", "/sys/class/pci_bus/", "/sys/class/net/"};
// Only a kernel can make these character devices, and programs such as UCX skip a device that has none.
constexpr std::array kDeviceNodes{"/dev/infiniband/uverbs", "/dev/infiniband/rdma_cm"};

bool begins_with(const char* path, const char* prefix) {
  for (; *prefix != '\0'; ++prefix, ++path) {
    if (*path != *prefix) return false;
    while (path[0] == '/' && path[1] == '/') ++path;
  }
  return true;
}

template <class Prefixes>
bool begins_with_any(const char* path, const Prefixes& prefixes) {
  return std::ranges::any_of(prefixes, [path](const char* prefix) { return begins_with(path, prefix); });
}

// Returns the type bits of the file's mode, or 0 if there is no such file.
mode_t type_of(const char* path, int flags) {
  struct stat status {};
  const auto call = next<"fstatat", int(int, const char*, struct stat*, int)>();
  return call(AT_FDCWD, path, &status, flags) == 0 ? status.st_mode & S_IFMT : 0;
}

// A folder that both trees have is the host's, so that a listing still shows the host's PCI devices.
bool prefers_mock(const char* on_host, const char* on_mock) {
  const mode_t type = type_of(on_mock, AT_SYMLINK_NOFOLLOW);
  return type != 0 && (type != S_IFDIR || type_of(on_host, 0) == 0);
}

}  // namespace

bool may_be_redirected(const char* path) {
  return path != nullptr && path[0] == '/' && (begins_with_any(path, kReplaced) || begins_with_any(path, kExtended));
}

Redirection::Redirection(const char* path) : path_(path) {
  const int error = errno;
  if (begins_with_any(path, kDeviceNodes)) {
    path_ = "/dev/null";
  } else if (&cqpoll_mock_sysfs_root != nullptr && cqpoll_mock_sysfs_root(buffer_.data(), buffer_.size())) {
    const std::size_t root_length = std::strlen(buffer_.data());
    std::strncat(buffer_.data(), path, buffer_.size() - root_length - 1);
    if (begins_with_any(path, kReplaced) || prefers_mock(path, buffer_.data())) {
      path_ = buffer_.data();
      root_length_ = root_length;
    }
  }
  errno = error;
}

void Redirection::restore(char* result) const {
  if (result == nullptr || root_length_ == 0 || std::strncmp(result, buffer_.data(), root_length_) != 0) return;
  const char* const rest = result[root_length_] != '\0' ? result + root_length_ : "/";
  std::memmove(result, rest, std::strlen(rest) + 1);
}

}  // namespace cqpoll::mock
