// The extended completion queue. It is built on the ordinary poll, and fetches one completion at a time.
#include "mock_verbs/verbs/extended_polling.h"

#include "mock_verbs/verbs/objects.h"

namespace cqpoll::mock::verbs {
namespace {

int next_poll(ibv_cq_ex* extended) {
  Cq& cq = to_mock(ibv_cq_ex_to_cq(extended));
  const int count = ibv_poll_cq(&cq, 1, &cq.current);
  if (count != 1) return count == 0 ? ENOENT : -count;
  extended->wr_id = cq.current.wr_id;
  extended->status = cq.current.status;
  return 0;
}

int start_poll(ibv_cq_ex* extended, ibv_poll_cq_attr* attributes) {
  if (attributes != nullptr && attributes->comp_mask != 0) return EINVAL;
  std::unique_lock lock(to_mock(ibv_cq_ex_to_cq(extended)).polling);
  const int error = next_poll(extended);
  if (error == 0) lock.release();
  return error;
}

void end_poll(ibv_cq_ex* extended) { to_mock(ibv_cq_ex_to_cq(extended)).polling.unlock(); }

// Returns the current completion. `field` is the flag that the queue's wc_flags must include for this read, or 0 if the
// read needs no flag.
const ibv_wc& current(ibv_cq_ex* extended, std::uint64_t field = 0) {
  const Cq& cq = to_mock(ibv_cq_ex_to_cq(extended));
  if ((cq.readable_fields & field) != field) {
    Call(Verb::poll_cq, cq).report_misuse("a field is read that is not in the wc_flags that it was made with");
  }
  return cq.current;
}

void install_readers(ibv_cq_ex& ops) {
  ops.start_poll = start_poll;
  ops.next_poll = next_poll;
  ops.end_poll = end_poll;
  ops.read_opcode = [](ibv_cq_ex* cq) { return current(cq).opcode; };
  ops.read_vendor_err = [](ibv_cq_ex* cq) { return current(cq).vendor_err; };
  ops.read_wc_flags = [](ibv_cq_ex* cq) { return current(cq).wc_flags; };
  ops.read_byte_len = [](ibv_cq_ex* cq) { return current(cq, IBV_WC_EX_WITH_BYTE_LEN).byte_len; };
  ops.read_imm_data = [](ibv_cq_ex* cq) { return current(cq, IBV_WC_EX_WITH_IMM).imm_data; };
  ops.read_qp_num = [](ibv_cq_ex* cq) { return current(cq, IBV_WC_EX_WITH_QP_NUM).qp_num; };
  ops.read_src_qp = [](ibv_cq_ex* cq) { return current(cq, IBV_WC_EX_WITH_SRC_QP).src_qp; };
  ops.read_slid = [](ibv_cq_ex* cq) { return std::uint32_t{current(cq, IBV_WC_EX_WITH_SLID).slid}; };
  ops.read_sl = [](ibv_cq_ex* cq) { return current(cq, IBV_WC_EX_WITH_SL).sl; };
  ops.read_dlid_path_bits = [](ibv_cq_ex* cq) { return current(cq, IBV_WC_EX_WITH_DLID_PATH_BITS).dlid_path_bits; };
}

}  // namespace

ibv_cq_ex* create_cq_ex(ibv_context* context, ibv_cq_init_attr_ex* wanted) noexcept {
  const std::uint32_t flags = (wanted->comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS) != 0 ? wanted->flags : 0;
  if ((wanted->wc_flags & ~std::uint64_t{IBV_WC_STANDARD_FLAGS}) != 0 ||
      wanted->comp_mask > IBV_CQ_INIT_ATTR_MASK_FLAGS || flags > IBV_CREATE_CQ_ATTR_SINGLE_THREADED) {
    Call(Verb::create_cq, to_mock(context)).run([] {
      refuse(EOPNOTSUPP, "timestamps, tags, parent domains and ignoring overruns are not supported");
    });
    return nullptr;
  }
  ibv_cq* cq = ibv_create_cq(context, static_cast<int>(wanted->cqe), wanted->cq_context, wanted->channel,
                             static_cast<int>(wanted->comp_vector));
  if (cq == nullptr) return nullptr;
  to_mock(cq).readable_fields = wanted->wc_flags;
  install_readers(to_mock(cq).extended());
  return &to_mock(cq).extended();
}

}  // namespace cqpoll::mock::verbs
