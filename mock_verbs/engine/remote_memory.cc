#include "mock_verbs/engine/remote_memory.h"

#include "mock_verbs/engine/errand.h"

namespace cqpoll::mock {
namespace {

// Keeps each visit short enough for the owner to wait out.
constexpr std::size_t kLargestKernelCopy = 16 << 20;

}  // namespace

void RemoteMemory::aim_at(NodeCore& node, Arena& arena, std::uint32_t qpn) {
  node_ = &node;
  arena_ = &arena;
  record_ = &arena.queue_pairs[index_of(qpn)];
  process_ = &node.fabric().slot(slot_of(qpn));
  qpn_ = qpn;
  path_ = slot_of(qpn) == node.slot() ? Path::same_process : Path::kernel;
  if (path_ == Path::kernel && node.fabric().settings().copy_path == CopyPath::agent) path_ = Path::agent;
  start_over();
}

void RemoteMemory::start_over() {
  moved_ = 0;
  errand_posted_ = false;
}

void RemoteMemory::fall_back_to_agent(const char* reason) {
  path_ = Path::agent;
  static std::atomic<bool> reported{false};
  const bool was_reported = reported.exchange(true);
  if (was_reported) return;
  say(std::string(reason) + ", so the target's agent thread copies large and one-sided transfers (slower)");
}

RemoteMemory::Result RemoteMemory::copy(Errand::Kind kind, std::span<const Range> remote, const Gather& local) {
  std::size_t range_start = 0;
  for (const Range& range : remote) {
    while (moved_ < range_start + range.length) {
      const Path path = path_;
      const std::size_t skipped = moved_ - range_start;
      const std::size_t length =
          std::min(range.length - skipped, path == Path::agent ? Errand::kBufferBytes : kLargestKernelCopy);
      const Range part{range.key, range.iova + skipped, range.address + skipped, length};
      const Gather pieces = local.slice(moved_, length);
      const Result result =
          path == Path::agent ? run_errand(kind, part, pieces) : copy_directly(kind, part.address, pieces);
      if (path != path_) continue;
      if (result != Result::done) return result;
      moved_ += length;
    }
    range_start += range.length;
  }
  moved_ = 0;
  return Result::done;
}

RemoteMemory::Result RemoteMemory::copy_directly(Errand::Kind kind, std::byte* address, const Gather& local) {
  const bool writing = kind == Errand::Kind::write;
  if (path_ == Path::same_process) {
    if (writing) {
      place_in_order(address, local);
    } else {
      local.fill_from(address);
    }
    return Result::done;
  }
  if (process_->pid_namespace.load() != node_->fabric().slot(node_->slot()).pid_namespace.load()) {
    fall_back_to_agent("the peer is in another PID namespace");
    return Result::pending;
  }

  // Programs spin on a WRITE's last byte, so it goes last.
  const iovec* windows = record_->door.begin_copy(address, local.size(), writing ? 1 : 0);
  const auto kernel_copy = writing ? ::process_vm_writev : ::process_vm_readv;
  ssize_t moved = 0;
  if (windows != nullptr) {
    moved = kernel_copy(process_->pid.load(), local.pieces().data(), local.pieces().size(), windows, 2, 0);
  }
  const int error = moved < 0 ? errno : 0;
  record_->door.end_copy();

  if (moved == static_cast<ssize_t>(local.size())) return Result::done;
  if (error == ESRCH) return Result::gone;
  if (error != 0 && error != EFAULT) {
    fall_back_to_agent("the kernel refuses cross-process copies here");
    return Result::pending;
  }
  return record_->door.is_evicted() ? Result::evicted : Result::fault;
}

RemoteMemory::Result RemoteMemory::run_errand(Errand::Kind kind, const Range& range, const Gather& local) {
  Errand& errand = record_->errand;
  const Errand::State state = errand.state.load();
  if (state == Errand::State::posted) return Result::pending;
  if (record_->door.is_evicted()) return Result::evicted;
  const bool was_posted = errand_posted_;
  errand_posted_ = false;
  if (was_posted && state != Errand::State::idle) {
    if (state == Errand::State::failed) return Result::fault;
    if (errand.kind != Errand::Kind::make_buffer) {
      if (kind != Errand::Kind::write) local.fill_from(arena_->at<std::byte>(errand.buffer));
      return Result::done;
    }
  }

  errand.kind = errand.buffer == 0 ? Errand::Kind::make_buffer : kind;
  errand.key = range.key;
  errand.iova = range.iova;
  errand.length = static_cast<std::uint32_t>(range.length);
  if (errand.kind == Errand::Kind::write) local.copy_to(arena_->at<std::byte>(errand.buffer));
  errand.state.store(Errand::State::posted);
  errand_posted_ = true;
  process_->ring(Topic::queue_pairs);
  return Result::pending;
}

RemoteMemory::Result RemoteMemory::apply(Errand::Kind kind, const Range& word, std::uint64_t operand,
                                         std::uint64_t swap, const Gather& result) {
  if (path_ != Path::agent) {
    const AtomicsTurn turn(*node_, *arena_, AtomicsTurn::name_of_visit(qpn_, record_->door.state()));
    if (!turn.is_held()) return Result::pending;
    std::uint64_t value = 0;
    Gather pieces;
    pieces.add(&value, sizeof(value));
    Result step = copy_directly(Errand::Kind::read, word.address, pieces);
    const std::uint64_t old_value = value;
    value = atomic_result(kind, old_value, operand, swap);
    if (step == Result::done && value != old_value) step = copy_directly(Errand::Kind::write, word.address, pieces);
    if (step == Result::done) result.fill_from(&old_value);
    if (path_ != Path::agent) return step;
  }
  if (Errand& errand = record_->errand; errand.state.load() != Errand::State::posted) {
    errand.operand = operand;
    errand.swap = swap;
    return run_errand(kind, word, result);
  }
  return Result::pending;
}

}  // namespace cqpoll::mock
