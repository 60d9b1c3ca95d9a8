#pragma once

#include <cstdint>
#include <span>

#include "mock_verbs/engine/gather.h"
#include "mock_verbs/engine/node_core.h"

namespace cqpoll::mock {

// Moves bytes to and from the peer's registered memory, from inside its door, by the fastest path that is allowed:
// a plain copy within one process, the kernel's cross-process copy, or errands for the peer's agent.
class RemoteMemory {
 public:
  enum class Result : std::uint8_t {
    done,
    pending,  // the peer's agent has yet to act; call again with the same arguments
    evicted,  // leave, and call again from a new visit
    gone,
    fault,  // registered memory is no longer mapped
  };

  // Checked against the peer's region already.
  struct Range {
    std::uint32_t key;
    std::uint64_t iova;
    std::byte* address;
    std::size_t length;
  };

  void aim_at(NodeCore& node, Arena& arena, std::uint32_t qpn);
  // Forgets how far the last request got.
  void start_over();
  bool is_idle() const { return moved_ == 0 && !errand_posted_; }

  // `kind` is read or write.
  Result copy(Errand::Kind kind, std::span<const Range> remote, const Gather& local);
  // `kind` is compare_swap or fetch_add. The old value goes to `result`.
  Result apply(Errand::Kind kind, const Range& word, std::uint64_t operand, std::uint64_t swap, const Gather& result);

 private:
  enum class Path : std::uint8_t { same_process, kernel, agent };

  Result copy_directly(Errand::Kind kind, std::byte* address, const Gather& local);
  Result run_errand(Errand::Kind kind, const Range& range, const Gather& local);
  void fall_back_to_agent(const char* reason);

  NodeCore* node_ = nullptr;
  Arena* arena_ = nullptr;
  QpRecord* record_ = nullptr;
  ProcessSlot* process_ = nullptr;
  std::uint32_t qpn_ = 0;
  Path path_ = Path::kernel;
  std::size_t moved_ = 0;
  bool errand_posted_ = false;
};

}  // namespace cqpoll::mock
