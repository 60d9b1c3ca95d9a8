#include "transport/memory/shared_memory.h"

#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "runtime/system.h"
#include "transport/memory/region.h"

namespace cqpoll::detail {
namespace {

// A file of huge pages will not do, because a fault in a hole that the peer has made may find no huge page.
bool is_safe_to_map(int file, std::size_t size) {
  struct stat status {};
  struct statfs file_system {};
  const int seals = ::fcntl(file, F_GET_SEALS);
  return seals >= 0 && (seals & F_SEAL_SHRINK) != 0 && ::fstat(file, &status) == 0 &&
         static_cast<std::size_t>(status.st_size) == size && ::fstatfs(file, &file_system) == 0 &&
         file_system.f_type == TMPFS_MAGIC;
}

}  // namespace

UninheritedFd make_shared_file(const char* name, std::size_t size) {
  UninheritedFd file([&] { return ::memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING); });
  if (!file || ::ftruncate(file.get(), static_cast<off_t>(size)) != 0 ||
      ::fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    throw system_failure("cannot make shared memory");
  }
  return file;
}

SharedMemory::SharedMemory(const UninheritedFd& file, std::size_t size) {
  if (!is_safe_to_map(file.get(), size)) {
    throw Error(Errc::protocol_error, "the peer's shared memory is not a sealed memfd of the agreed size");
  }
  const auto no_fork_meanwhile = lock_process();
  void* start = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (start == MAP_FAILED) throw system_failure("cannot map shared memory, for which vm.max_map_count sets a limit");
  ::madvise(start, size, MADV_DONTFORK);
  bytes_ = {static_cast<std::byte*>(start), size};
}

// In a forked child, the addresses may have been given to another mapping.
SharedMemory::~SharedMemory() {
  if (!generation_.is_inherited()) ::munmap(bytes_.data(), bytes_.size());
}

// A kernel before Linux 5.14 does not know the advice, and allocates each page when it is first touched.
bool SharedMemory::allocate(std::span<std::byte> part) noexcept {
  const std::size_t before = reinterpret_cast<std::uintptr_t>(part.data()) % static_cast<std::size_t>(::getpagesize());
  return ::madvise(part.data() - before, before + part.size(), kPopulateWrite) == 0 || errno == EINVAL;
}

void SharedMemory::release(std::span<std::byte> part) noexcept { ::madvise(part.data(), part.size(), MADV_REMOVE); }

void SharedMemory::make_read_only(std::span<std::byte> part) {
  if (::mprotect(part.data(), part.size(), PROT_READ) != 0) throw system_failure("cannot protect shared memory");
}

}  // namespace cqpoll::detail
