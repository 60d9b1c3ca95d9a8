#include "mock_verbs/fabric/fabric.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cstdio>
#include <new>

namespace cqpoll::mock {
namespace {

constexpr off_t kFileBytes = off_t{kProcessSlots} * off_t{kArenaBytes};

off_t arena_offset(std::uint32_t slot) { return off_t{slot} * off_t{kArenaBytes}; }

Mapping map(int fd, off_t offset, std::size_t bytes) {
  void* address = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, fd, offset);
  if (address == MAP_FAILED) refuse(errno, "cannot map the mock fabric (is `ulimit -v` set?)");
  ::madvise(address, bytes, MADV_DONTDUMP);  // a core dump would fill in every hole
  return Mapping(address, Unmap{bytes});
}

bool is_file(const struct stat& status, ino_t inode) { return status.st_ino == inode && status.st_size == kFileBytes; }

}  // namespace

void Unmap::operator()(void* address) const { ::munmap(address, bytes); }

std::shared_ptr<Fabric> Fabric::create(const Machine& machine) {
  Descriptor file(::memfd_create("cqpoll-mock-fabric", MFD_CLOEXEC), "memfd_create");
  if (::ftruncate(file.get(), kFileBytes) != 0) refuse(errno, "cannot size the mock fabric (is `ulimit -f` set?)");
  const Mapping memory = map(file.get(), 0, sizeof(FabricHeader));
  auto* header = new (memory.get()) FabricHeader;
  header->machine = machine;
  return std::make_shared<Fabric>(std::move(file));
}

// The inherited descriptor outlasts the launcher and crosses a change of user. The path serves a process whose parent
// closed all descriptors.
std::shared_ptr<Fabric> Fabric::open(const std::string& locator) {
  int pid = 0;
  int fd = 0;
  ino_t inode = 0;
  if (std::sscanf(locator.c_str(), "%d:%d:%lu", &pid, &fd, &inode) != 3) {
    refuse(EINVAL, std::string(kFabricVariable) + " was not set by `cqpoll mock`");
  }
  struct stat status {};
  if (::fstat(fd, &status) == 0 && is_file(status, inode)) {
    return std::make_shared<Fabric>(Descriptor(::fcntl(fd, F_DUPFD_CLOEXEC, 0), "dup"));
  }
  const std::string path = "/proc/" + std::to_string(pid) + "/fd/" + std::to_string(fd);
  if (::stat(path.c_str(), &status) != 0 || !is_file(status, inode)) {
    refuse(ENODEV, "the `cqpoll mock` that started this process has ended or is out of reach");
  }
  return std::make_shared<Fabric>(Descriptor(::open(path.c_str(), O_RDWR | O_CLOEXEC), "cannot open the mock fabric"));
}

Fabric::Fabric(Descriptor file) : file_(std::move(file)), header_(map(file_.get(), 0, sizeof(FabricHeader))) {
  if (header().magic != FabricHeader::kMagic) {
    refuse(EPROTO, "the mock fabric was made by another version of cqpoll; use one version throughout");
  }
}

std::string Fabric::locator() const {
  struct stat status {};
  if (::fstat(file_.get(), &status) != 0) refuse(errno, "fstat");
  return std::to_string(::getpid()) + ":" + std::to_string(file_.get()) + ":" + std::to_string(status.st_ino);
}

Mapping Fabric::map_arena(std::uint32_t slot) const { return map(file_.get(), arena_offset(slot), kArenaBytes); }

void Fabric::wipe_arena(std::uint32_t slot) const {
  if (::fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, arena_offset(slot), kArenaBytes) != 0) {
    refuse(errno, "cannot clear an arena of the mock fabric");
  }
}

}  // namespace cqpoll::mock
