#pragma once

#include <cstddef>
#include <cstdint>

// As in libibverbs, fork safety keeps whole pages out of a child process. The child therefore also loses any other data
// that shares a page with a region.
namespace cqpoll::mock::verbs {

struct Opened;

struct Pages {
  Pages(const void* address, std::size_t length);

  std::uintptr_t start = 0;
  std::size_t bytes = 0;
};

// Both functions do nothing unless the program has asked for fork safety. return_to_children() keeps withholding the
// pages that the context's other regions cover.
int keep_from_children(const Pages& pages);
void return_to_children(const Pages& pages, Opened& opened);
// For a new region. On an old kernel, this also notes that it is too late for ibv_fork_init().
void protect_from_forks(const Pages& pages, Opened& opened);

}  // namespace cqpoll::mock::verbs
