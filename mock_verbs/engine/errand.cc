#include "mock_verbs/engine/errand.h"

namespace cqpoll::mock {

#ifdef __SANITIZE_THREAD__
extern "C" void AnnotateIgnoreWritesBegin(const char* file, int line);
extern "C" void AnnotateIgnoreWritesEnd(const char* file, int line);
#endif

namespace {

// An errand stands for DMA that another process asked for. What orders it with the program's own accesses passes
// through that process, where ThreadSanitizer cannot follow; so it is as unseen as the kernel's copy, or a NIC's.
struct AsDma {
#ifdef __SANITIZE_THREAD__
  AsDma() { AnnotateIgnoreWritesBegin(__FILE__, __LINE__); }
  ~AsDma() { AnnotateIgnoreWritesEnd(__FILE__, __LINE__); }
#endif
};

}  // namespace

void place_in_order(std::byte* destination, const Gather& source) {
  const std::size_t last = source.size() - 1;
  source.slice(0, last).copy_to(destination);
  std::byte tail{};
  source.slice(last, 1).copy_to(&tail);
  std::atomic_ref(destination[last]).store(tail);
}

bool serve_errand(Node& node, Errand& errand, Heap::Block& buffer) {
  const auto finish = [&](Errand::State state) {
    errand.state.store(state);
    return true;
  };
  if (errand.kind == Errand::Kind::make_buffer) {
    try {
      buffer = node.heap().allocate(Errand::kBufferBytes);
    } catch (const std::system_error&) {
      return finish(Errand::State::failed);
    }
    errand.buffer = buffer.offset();
    return finish(Errand::State::done);
  }

  const auto windows = node.windows().hold();
  const RegionRecord* region = node.arena().regions.find(errand.key, errand.iova, errand.length);
  if (region == nullptr) return finish(Errand::State::failed);
  [[maybe_unused]] const AsDma unseen;
  std::byte* memory = region->translate(errand.iova);
  Gather carried;
  carried.add(node.arena().at<std::byte>(buffer.offset()), errand.length);
  if (errand.kind == Errand::Kind::write) {
    place_in_order(memory, carried);
  } else if (errand.kind == Errand::Kind::read) {
    carried.fill_from(memory);
  } else {
    const AtomicsTurn turn(node, node.arena(), AtomicsTurn::kAgent);
    if (!turn.is_held()) return false;
    std::uint64_t value = 0;
    std::memcpy(&value, memory, sizeof(value));
    carried.fill_from(&value);
    value = atomic_result(errand.kind, value, errand.operand, errand.swap);
    std::memcpy(memory, &value, sizeof(value));
  }
  return finish(Errand::State::done);
}

AtomicsTurn::AtomicsTurn(NodeCore& node, Arena& target, std::uint64_t name)
    : holder_(target.atomics_holder), name_(name) {
  std::uint64_t holder = 0;
  while (!holder_.compare_exchange_strong(holder, name)) {
    if (holder == kAgent) return;
    if (holder == 0) continue;
    // Once that visit is over, one way or another, a turn that still bears its name is free to take.
    const auto qpn = static_cast<std::uint32_t>(holder >> 32);
    QpRecord& record = target.queue_pairs[index_of(qpn)];
    record.door.wait_out(node.fabric(), node.slot(), holder & 0xffff, record.peer_life.load());
  }
  held_ = true;
}

AtomicsTurn::~AtomicsTurn() {
  std::uint64_t mine = name_;
  if (held_) holder_.compare_exchange_strong(mine, 0);
}

}  // namespace cqpoll::mock
