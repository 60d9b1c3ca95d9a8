#include "mock_verbs/engine/remote_memory.h"

#include "mock_verbs/engine/remote_copy.h"

namespace cqpoll::mock {
namespace {

// This limit keeps each stay inside the gate short enough for the owner to wait for its end.
constexpr std::size_t kLargestKernelCopy = 16 << 20;

}  // namespace

void RemoteMemory::connect(NodeCore& node, ArenaMapping& mapping, std::uint32_t qpn) {
  node_ = &node;
  mapping_ = &mapping;
  record_ = &mapping.arena().queue_pairs[index_of(qpn)];
  process_ = &node.fabric().slot(slot_of(qpn));
  qpn_ = qpn;
  path_ = slot_of(qpn) == node.slot() ? Path::same_process : Path::kernel;
  if (path_ == Path::kernel && node.fabric().settings().copy_path == CopyPath::agent) path_ = Path::agent;
  reset_progress();
}

void RemoteMemory::reset_progress() {
  moved_ = 0;
  request_posted_ = false;
}

void RemoteMemory::fall_back_to_agent(const char* reason) {
  path_ = Path::agent;
  static std::atomic<bool> reported{false};
  const bool was_reported = reported.exchange(true);
  if (was_reported) return;
  print_line(std::string(reason) + ", so the target's agent thread copies large and one-sided transfers (slower)");
}

RemoteMemory::Result RemoteMemory::copy(RemoteCopyRequest::Kind kind, std::span<const Range> remote,
                                        const SgList& local) {
  std::size_t range_start = 0;
  for (const Range& range : remote) {
    while (moved_ < range_start + range.length) {
      const Path path = path_;
      const std::size_t skipped = moved_ - range_start;
      const std::size_t length =
          std::min(range.length - skipped, path == Path::agent ? RemoteCopyRequest::kBufferBytes : kLargestKernelCopy);
      const Range part{range.key, range.iova + skipped, range.address + skipped, length};
      const SgList pieces = local.slice(moved_, length);
      const Result result =
          path == Path::agent ? copy_through_agent(kind, part, pieces) : copy_directly(kind, part.address, pieces);
      if (path != path_) continue;
      if (result != Result::done) return result;
      moved_ += length;
    }
    range_start += range.length;
  }
  moved_ = 0;
  return Result::done;
}

RemoteMemory::Result RemoteMemory::copy_directly(RemoteCopyRequest::Kind kind, std::byte* address,
                                                 const SgList& local) {
  const bool writing = kind == RemoteCopyRequest::Kind::write;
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

  // Programs spin on the last byte of a WRITE, so that byte is copied last.
  const iovec* ranges = record_->gate.begin_copy(address, local.size(), writing ? 1 : 0);
  const auto kernel_copy = writing ? ::process_vm_writev : ::process_vm_readv;
  ssize_t moved = 0;
  if (ranges != nullptr) {
    moved = kernel_copy(process_->pid.load(), local.pieces().data(), local.pieces().size(), ranges, 2, 0);
  }
  const int error = moved < 0 ? errno : 0;
  record_->gate.end_copy();

  if (moved == static_cast<ssize_t>(local.size())) return Result::done;
  if (error == ESRCH) return Result::gone;
  if (error != 0 && error != EFAULT) {
    fall_back_to_agent("the kernel refuses cross-process copies here");
    return Result::pending;
  }
  return record_->gate.is_evicted() ? Result::evicted : Result::fault;
}

RemoteMemory::Result RemoteMemory::copy_through_agent(RemoteCopyRequest::Kind kind, const Range& range,
                                                      const SgList& local) {
  RemoteCopyRequest& copy_request = record_->copy_request;
  const RemoteCopyRequest::State state = copy_request.state.load();
  if (state == RemoteCopyRequest::State::posted) return Result::pending;
  if (record_->gate.is_evicted()) return Result::evicted;
  const bool was_posted = request_posted_;
  request_posted_ = false;
  if (was_posted && state != RemoteCopyRequest::State::idle) {
    if (state == RemoteCopyRequest::State::failed) return Result::fault;
    if (copy_request.kind != RemoteCopyRequest::Kind::make_buffer) {
      if (kind != RemoteCopyRequest::Kind::write) local.fill_from(mapping_->at<std::byte>(copy_request.buffer));
      return Result::done;
    }
  }

  copy_request.kind = copy_request.buffer == 0 ? RemoteCopyRequest::Kind::make_buffer : kind;
  copy_request.key = range.key;
  copy_request.iova = range.iova;
  copy_request.length = static_cast<std::uint32_t>(range.length);
  if (copy_request.kind == RemoteCopyRequest::Kind::write) local.copy_to(mapping_->at<std::byte>(copy_request.buffer));
  copy_request.state.store(RemoteCopyRequest::State::posted);
  request_posted_ = true;
  process_->notify(Topic::queue_pairs);
  return Result::pending;
}

RemoteMemory::Result RemoteMemory::apply(RemoteCopyRequest::Kind kind, const Range& word, std::uint64_t operand,
                                         std::uint64_t swap, const SgList& result) {
  if (path_ != Path::agent) {
    const AtomicsLock atomics_lock(*node_, mapping_->arena(),
                                   AtomicsLock::id_of_requester(qpn_, record_->gate.state()));
    if (!atomics_lock.is_held()) return Result::pending;
    std::uint64_t value = 0;
    SgList pieces;
    pieces.add(&value, sizeof(value));
    Result step = copy_directly(RemoteCopyRequest::Kind::read, word.address, pieces);
    const std::uint64_t old_value = value;
    value = atomic_result(kind, old_value, operand, swap);
    if (step == Result::done && value != old_value) {
      step = copy_directly(RemoteCopyRequest::Kind::write, word.address, pieces);
    }
    if (step == Result::done) result.fill_from(&old_value);
    if (path_ != Path::agent) return step;
  }
  if (RemoteCopyRequest& copy_request = record_->copy_request;
      copy_request.state.load() != RemoteCopyRequest::State::posted) {
    copy_request.operand = operand;
    copy_request.swap = swap;
    return copy_through_agent(kind, word, result);
  }
  return Result::pending;
}

}  // namespace cqpoll::mock
