// The ibv_wr_* interface. It builds a list of work requests, and passes the list to the ordinary post.
#include "mock_verbs/verbs/extended_posting.h"

#include "mock_verbs/verbs/instrumented_data_path.h"
#include "mock_verbs/verbs/objects.h"

namespace cqpoll::mock::verbs {
namespace {

using Request = RequestBatch::Request;

RequestBatch& batch_of(ibv_qp_ex* qp) { return *to_mock(&qp->qp_base).batch; }

ibv_send_wr& begin(ibv_qp_ex* qp, ibv_wr_opcode opcode) {
  RequestBatch& batch = batch_of(qp);
  if ((batch.opcodes >> opcode & 1) == 0) {
    batch.broken_rule = "an operation is not in the send_ops_flags that it was made with";
  }
  if (batch.count == batch.requests.size()) batch.requests.emplace_back();
  Request& request = batch.requests[batch.count++];
  request.sges.clear();
  // IBV_SEND_INLINE is ignored here, because only the choice of setter decides whether the data is inline.
  request.wr = {.wr_id = qp->wr_id, .opcode = opcode, .send_flags = qp->wr_flags & ~unsigned{IBV_SEND_INLINE}};
  return request.wr;
}

ibv_send_wr& begin_transfer(ibv_qp_ex* qp, ibv_wr_opcode opcode, std::uint32_t key, std::uint64_t address) {
  ibv_send_wr& wr = begin(qp, opcode);
  wr.wr.rdma = {address, key};
  return wr;
}

Request& latest(ibv_qp_ex* qp) {
  RequestBatch& batch = batch_of(qp);
  if (batch.count == 0) {
    begin(qp, IBV_WR_SEND);
    batch.broken_rule = "a setter was called before any operation";
  }
  return batch.requests[batch.count - 1];
}

void set_inline_list(ibv_qp_ex* qp, std::size_t count, const ibv_data_buf* buffers) {
  Request& request = latest(qp);
  std::vector<std::byte>& bytes = request.inline_bytes;
  bytes.clear();
  for (const ibv_data_buf& buffer : std::span(buffers, count)) {
    const auto* start = static_cast<const std::byte*>(buffer.addr);
    bytes.insert(bytes.end(), start, start + buffer.length);
  }
  request.sges = {{reinterpret_cast<std::uintptr_t>(bytes.data()), static_cast<std::uint32_t>(bytes.size()), 0}};
  request.wr.send_flags |= IBV_SEND_INLINE;
}

void start(ibv_qp_ex* qp) {
  RequestBatch& batch = batch_of(qp);
  batch.building.lock();
  batch.count = 0;
  batch.broken_rule = nullptr;
}

int complete(ibv_qp_ex* qp) {
  RequestBatch& batch = batch_of(qp);
  const std::lock_guard lock(batch.building, std::adopt_lock);
  if (batch.broken_rule != nullptr) {
    return Call(Verb::post_send, to_mock(&qp->qp_base)).run([&] { refuse(EINVAL, batch.broken_rule); });
  }
  ibv_send_wr* first = nullptr;
  for (std::size_t left = batch.count; left > 0; --left) {
    Request& request = batch.requests[left - 1];
    request.wr.sg_list = request.sges.data();
    request.wr.num_sge = static_cast<int>(request.sges.size());
    request.wr.next = first;
    first = &request.wr;
  }
  return first != nullptr ? post_whole_list(&qp->qp_base, first) : 0;
}

void install_operations(ibv_qp_ex& ops) {
  using Key = std::uint32_t;
  using Word = std::uint64_t;
  ops.wr_send = [](ibv_qp_ex* qp) { begin(qp, IBV_WR_SEND); };
  ops.wr_send_imm = [](ibv_qp_ex* qp, __be32 data) { begin(qp, IBV_WR_SEND_WITH_IMM).imm_data = data; };
  ops.wr_send_inv = [](ibv_qp_ex* qp, Key key) { begin(qp, IBV_WR_SEND_WITH_INV).invalidate_rkey = key; };
  ops.wr_local_inv = [](ibv_qp_ex* qp, Key key) { begin(qp, IBV_WR_LOCAL_INV).invalidate_rkey = key; };
  ops.wr_rdma_read = [](ibv_qp_ex* qp, Key key, Word at) { begin_transfer(qp, IBV_WR_RDMA_READ, key, at); };
  ops.wr_rdma_write = [](ibv_qp_ex* qp, Key key, Word at) { begin_transfer(qp, IBV_WR_RDMA_WRITE, key, at); };
  ops.wr_rdma_write_imm = [](ibv_qp_ex* qp, Key key, Word at, __be32 data) {
    begin_transfer(qp, IBV_WR_RDMA_WRITE_WITH_IMM, key, at).imm_data = data;
  };
  ops.wr_atomic_cmp_swp = [](ibv_qp_ex* qp, Key key, Word at, Word compare, Word swap) {
    begin(qp, IBV_WR_ATOMIC_CMP_AND_SWP).wr.atomic = {at, compare, swap, key};
  };
  ops.wr_atomic_fetch_add = [](ibv_qp_ex* qp, Key key, Word at, Word add) {
    begin(qp, IBV_WR_ATOMIC_FETCH_AND_ADD).wr.atomic = {at, add, 0, key};
  };
  ops.wr_bind_mw = [](ibv_qp_ex* qp, ibv_mw* mw, Key key, const ibv_mw_bind_info* info) {
    begin(qp, IBV_WR_BIND_MW).bind_mw = {mw, key, *info};
  };
}

// No queue pair can be created with these operations, so calling one only makes the batch fail. This is a template
// because the headers of rdma-core before 44 have no atomic write.
template <class Operations>
void install_failing_operations(Operations& ops) {
  const auto fail = [](ibv_qp_ex* qp, auto...) { begin(qp, IBV_WR_TSO); };
  ops.wr_send_tso = fail;
  if constexpr (requires { ops.wr_atomic_write; }) ops.wr_atomic_write = fail;
}

}  // namespace

void install_builders(ibv_qp_ex& ops) {
  install_operations(ops);
  install_failing_operations(ops);
  ops.wr_start = start;
  ops.wr_complete = complete;
  ops.wr_abort = [](ibv_qp_ex* qp) { batch_of(qp).building.unlock(); };
  ops.wr_set_ud_addr = [](ibv_qp_ex* qp, ibv_ah* ah, std::uint32_t qpn, std::uint32_t qkey) {
    latest(qp).wr.wr.ud = {ah, qpn, qkey};
  };
  ops.wr_set_sge = [](ibv_qp_ex* qp, std::uint32_t key, std::uint64_t address, std::uint32_t length) {
    latest(qp).sges = {{address, length, key}};
  };
  ops.wr_set_sge_list = [](ibv_qp_ex* qp, std::size_t count, const ibv_sge* sges) {
    latest(qp).sges.assign(sges, sges + count);
  };
  ops.wr_set_inline_data_list = set_inline_list;
  ops.wr_set_inline_data = [](ibv_qp_ex* qp, void* address, std::size_t length) {
    const ibv_data_buf only{address, length};
    set_inline_list(qp, 1, &only);
  };
}

}  // namespace cqpoll::mock::verbs
