#pragma once

#include <cstdint>
#include <span>

#include "mock_verbs/engine/node_core.h"
#include "mock_verbs/engine/sg_list.h"

namespace cqpoll::mock {

// Copies bytes to and from the peer's registered memory. It uses the fastest path that is allowed: a plain copy within
// one process, the kernel's cross-process copy, or a RemoteCopyRequest to the peer's agent. The requester owns this
// object, and calls copy() and apply() only while inside the peer's gate.
class RemoteMemory {
 public:
  enum class Result : std::uint8_t {
    done,
    pending,  // The peer's agent has not acted yet. Call again with the same arguments.
    evicted,  // Leave the gate, enter it again, and repeat the call.
    gone,
    fault,  // The registered memory is no longer mapped.
  };

  // A range of the peer's memory, which the caller has already checked against the peer's region.
  struct Range {
    std::uint32_t key;
    std::uint64_t iova;
    std::byte* address;
    std::size_t length;
  };

  void connect(NodeCore& node, ArenaMapping& mapping, std::uint32_t qpn);
  // Forgets how many bytes of the last request were copied, so that the next call starts from the beginning.
  void reset_progress();
  bool is_idle() const { return moved_ == 0 && !request_posted_; }

  // `kind` must be read or write.
  Result copy(RemoteCopyRequest::Kind kind, std::span<const Range> remote, const SgList& local);
  // `kind` must be compare_swap or fetch_add. The old value of the word is stored in `result`.
  Result apply(RemoteCopyRequest::Kind kind, const Range& word, std::uint64_t operand, std::uint64_t swap,
               const SgList& result);

 private:
  enum class Path : std::uint8_t { same_process, kernel, agent };

  Result copy_directly(RemoteCopyRequest::Kind kind, std::byte* address, const SgList& local);
  Result copy_through_agent(RemoteCopyRequest::Kind kind, const Range& range, const SgList& local);
  void fall_back_to_agent(const char* reason);

  NodeCore* node_ = nullptr;
  ArenaMapping* mapping_ = nullptr;
  QpRecord* record_ = nullptr;
  ProcessSlot* process_ = nullptr;
  std::uint32_t qpn_ = 0;
  Path path_ = Path::kernel;
  std::size_t moved_ = 0;
  bool request_posted_ = false;
};

}  // namespace cqpoll::mock
