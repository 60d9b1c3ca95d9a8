#pragma once

#include <cstddef>
#include <cstdint>

// As in libibverbs, fork safety keeps whole pages out of a child, and with them whatever shares them with a region.
namespace cqpoll::mock::verbs {

struct Opened;

struct Pages {
  Pages(const void* address, std::size_t length);

  std::uintptr_t start = 0;
  std::size_t bytes = 0;
};

// Both do nothing unless the program has asked for fork safety. The second leaves out the context's other regions.
int keep_from_children(const Pages& pages);
void return_to_children(const Pages& pages, Opened& opened);

}  // namespace cqpoll::mock::verbs
