#include "mock_verbs/engine/remote_copy.h"

namespace cqpoll::mock {

#ifdef __SANITIZE_THREAD__
extern "C" void AnnotateIgnoreWritesBegin(const char* file, int line);
extern "C" void AnnotateIgnoreWritesEnd(const char* file, int line);
#endif

namespace {

// Hides this thread's writes from ThreadSanitizer while it exists. A copy request stands for DMA that another process
// asked for. The synchronisation between the copy and the program's own accesses passes through that other process,
// where ThreadSanitizer cannot follow it. So the copy must be as invisible as a copy by the kernel or by a NIC.
struct AsDma {
#ifdef __SANITIZE_THREAD__
  AsDma() { AnnotateIgnoreWritesBegin(__FILE__, __LINE__); }
  ~AsDma() { AnnotateIgnoreWritesEnd(__FILE__, __LINE__); }
#endif
};

}  // namespace

void place_in_order(std::byte* destination, const SgList& source) {
  const std::size_t last = source.size() - 1;
  source.slice(0, last).copy_to(destination);
  std::byte tail{};
  source.slice(last, 1).copy_to(&tail);
  std::atomic_ref(destination[last]).store(tail);
}

bool serve_copy_request(Node& node, RemoteCopyRequest& copy_request, Heap::Block& buffer) {
  const auto finish = [&](RemoteCopyRequest::State state) {
    copy_request.state.store(state);
    return true;
  };
  if (copy_request.kind == RemoteCopyRequest::Kind::make_buffer) {
    try {
      buffer = node.heap().allocate(RemoteCopyRequest::kBufferBytes);
    } catch (const std::system_error&) {
      return finish(RemoteCopyRequest::State::failed);
    }
    copy_request.buffer = buffer.offset();
    return finish(RemoteCopyRequest::State::done);
  }

  const auto windows = node.windows().hold();
  const RegionRecord* region = node.arena().regions.find(copy_request.key, copy_request.iova, copy_request.length);
  if (region == nullptr) return finish(RemoteCopyRequest::State::failed);
  [[maybe_unused]] const AsDma unseen;
  std::byte* memory = region->translate(copy_request.iova);
  SgList bounce;
  bounce.add(node.mapping().at<std::byte>(buffer.offset()), copy_request.length);
  if (copy_request.kind == RemoteCopyRequest::Kind::write) {
    place_in_order(memory, bounce);
  } else if (copy_request.kind == RemoteCopyRequest::Kind::read) {
    bounce.fill_from(memory);
  } else {
    const AtomicsLock atomics_lock(node, node.arena(), AtomicsLock::kAgent);
    if (!atomics_lock.is_held()) return false;
    std::uint64_t value = 0;
    std::memcpy(&value, memory, sizeof(value));
    bounce.fill_from(&value);
    value = atomic_result(copy_request.kind, value, copy_request.operand, copy_request.swap);
    std::memcpy(memory, &value, sizeof(value));
  }
  return finish(RemoteCopyRequest::State::done);
}

AtomicsLock::AtomicsLock(NodeCore& node, Arena& target, std::uint64_t name)
    : holder_(target.atomics_holder), name_(name) {
  std::uint64_t holder = 0;
  while (!holder_.compare_exchange_strong(holder, name)) {
    if (holder == kAgent) return;
    if (holder == 0) continue;
    // Wait until the holder has left its gate or has been evicted. If the lock still has the holder's id after that,
    // the next compare-exchange takes the lock over.
    const auto qpn = static_cast<std::uint32_t>(holder >> 32);
    QpRecord& record = target.queue_pairs[index_of(qpn)];
    record.gate.wait_for_requester(node.fabric(), node.slot(), holder & 0xffff, record.peer_incarnation.load());
  }
  held_ = true;
}

AtomicsLock::~AtomicsLock() {
  std::uint64_t mine = name_;
  if (held_) holder_.compare_exchange_strong(mine, 0);
}

}  // namespace cqpoll::mock
