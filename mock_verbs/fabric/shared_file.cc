#include "mock_verbs/fabric/shared_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cstdio>

namespace cqpoll::mock {

void Unmap::operator()(void* address) const { ::munmap(address, bytes); }

SharedFile SharedFile::create(const char* name, off_t bytes) {
  Descriptor file(::memfd_create(name, MFD_CLOEXEC), "memfd_create");
  if (::ftruncate(file.get(), bytes) != 0) refuse_for_errno("cannot size the mock fabric (is `ulimit -f` set?)");
  return SharedFile(std::move(file));
}

// There are two ways to reach the file. The inherited descriptor still works after the launcher has ended or the user
// has changed. The path under /proc works for a process whose parent closed all descriptors.
SharedFile SharedFile::open(const std::string& locator, off_t bytes) {
  int pid = 0;
  int fd = 0;
  ino_t inode = 0;
  if (std::sscanf(locator.c_str(), "%d:%d:%lu", &pid, &fd, &inode) != 3) {
    refuse(EINVAL, "the fabric's environment variable was not set by `cqpoll mock`");
  }
  struct stat status {};
  const auto is_the_file = [&] { return status.st_ino == inode && status.st_size == bytes; };
  if (::fstat(fd, &status) == 0 && is_the_file()) return SharedFile(Descriptor(::fcntl(fd, F_DUPFD_CLOEXEC, 0), "dup"));
  const std::string path = "/proc/" + std::to_string(pid) + "/fd/" + std::to_string(fd);
  if (::stat(path.c_str(), &status) != 0 || !is_the_file()) {
    refuse(ENODEV, "the `cqpoll mock` that started this process has ended, is out of reach, or is of another version");
  }
  return SharedFile(Descriptor(::open(path.c_str(), O_RDWR | O_CLOEXEC), "cannot open the mock fabric"));
}

ino_t SharedFile::inode() const {
  struct stat status {};
  if (::fstat(file_.get(), &status) != 0) refuse_for_errno("fstat");
  return status.st_ino;
}

std::string SharedFile::locator() const {
  return std::to_string(::getpid()) + ":" + std::to_string(file_.get()) + ":" + std::to_string(inode());
}

Mapping SharedFile::map(off_t offset, std::size_t bytes) const {
  void* address = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, file_.get(), offset);
  if (address == MAP_FAILED) refuse_for_errno("cannot map the mock fabric (is `ulimit -v` set?)");
  ::madvise(address, bytes, MADV_DONTDUMP);  // A core dump would fill in every hole of the sparse file.
  return Mapping(address, Unmap{bytes});
}

void SharedFile::wipe(off_t offset, off_t bytes) const {
  if (::fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, bytes) != 0) {
    refuse_for_errno("cannot clear an arena of the mock fabric");
  }
}

}  // namespace cqpoll::mock
