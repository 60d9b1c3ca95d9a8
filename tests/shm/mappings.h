#pragma once

// The shared memory of this process, as a peer or an operator could find it.
#include <fcntl.h>
#include <sys/mman.h>

#include <fstream>

#include "tests/support/on_mock.h"

namespace cqpoll::test {

struct Mapping {
  // These two go through the kernel, so ThreadSanitizer does not see the race that a test intends.
  void write(std::size_t offset, const std::string& bytes) const {
    const int memory = ::open("/proc/self/mem", O_RDWR | O_CLOEXEC);
    EXPECT_EQ(::pwrite(memory, bytes.data(), bytes.size(), static_cast<off_t>(start + offset)), std::ssize(bytes));
    ::close(memory);
  }
  std::string read() const {
    std::string bytes(size, '\0');
    std::ifstream("/proc/self/mem").seekg(static_cast<std::streamoff>(start)).read(bytes.data(), std::ssize(bytes));
    return bytes;
  }

  bool contains(const void* byte) const { return reinterpret_cast<std::uintptr_t>(byte) - start < size; }
  std::size_t allocated_bytes() const {
    const auto page = static_cast<std::size_t>(::getpagesize());
    std::vector<unsigned char> pages(size / page);
    EXPECT_EQ(::mincore(reinterpret_cast<void*>(start), size, pages.data()), 0);
    return page * static_cast<std::size_t>(std::ranges::count_if(pages, [](unsigned char each) { return each & 1; }));
  }

  std::uintptr_t start = 0;
  std::size_t size = 0;
  bool is_writable = false;
  std::uint64_t file = 0;  // the inode
};

inline std::vector<Mapping> mappings_of(const std::string& name = "cqpoll-link") {
  std::vector<Mapping> found;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find("/memfd:" + name) == std::string::npos) continue;
    std::istringstream fields(line);
    Mapping& mapping = found.emplace_back();
    std::uintptr_t end = 0;
    std::string rights;
    std::string ignored;
    (fields >> std::hex >> mapping.start).ignore() >> end >> rights >> ignored >> ignored >> std::dec >> mapping.file;
    mapping.size = end - mapping.start;
    mapping.is_writable = rights[1] == 'w';
  }
  return found;
}

// A mapping of another link than `known`.
inline Mapping other_mapping(const Mapping& known) {
  const std::vector<Mapping> all = mappings_of();
  return *std::ranges::find_if(all, [&](const Mapping& each) { return each.file != known.file; });
}

// Also fails a test that leaves shared memory behind.
struct OnShm : OnMock {
  ~OnShm() override {
    EXPECT_TRUE(
        comes_true([] { return mappings_of("cqpoll-link").empty() && mappings_of("cqpoll-doorbell").empty(); }));
  }
};

struct OnShmInEveryMode : OnShm, testing::WithParamInterface<Waiting> {};

}  // namespace cqpoll::test
