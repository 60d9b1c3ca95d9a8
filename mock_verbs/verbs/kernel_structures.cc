// Converts path records, address attributes and QP attributes between their kernel and user forms. Libraries that talk
// to the kernel themselves use these functions.
#include <infiniband/sa.h>
#include <infiniband/verbs.h>
#include <rdma/ib_user_sa.h>

#include <cstring>

namespace {

template <class To, class From>
void assign(To& to, From from) {
  to = static_cast<To>(from);
}

}  // namespace

#define CQPOLL_COPY(field) assign(to->field, from->field)

template <class To, class From>
static void copy_path(To* to, const From* from) {
  std::memcpy(&to->dgid, &from->dgid, sizeof(ibv_gid));
  std::memcpy(&to->sgid, &from->sgid, sizeof(ibv_gid));
  CQPOLL_COPY(dlid);
  CQPOLL_COPY(slid);
  CQPOLL_COPY(raw_traffic);
  CQPOLL_COPY(flow_label);
  CQPOLL_COPY(hop_limit);
  CQPOLL_COPY(traffic_class);
  CQPOLL_COPY(reversible);
  CQPOLL_COPY(numb_path);
  CQPOLL_COPY(pkey);
  CQPOLL_COPY(sl);
  CQPOLL_COPY(mtu_selector);
  CQPOLL_COPY(mtu);
  CQPOLL_COPY(rate_selector);
  CQPOLL_COPY(rate);
  CQPOLL_COPY(preference);
  CQPOLL_COPY(packet_life_time_selector);
  CQPOLL_COPY(packet_life_time);
}

extern "C" {

void ibv_copy_path_rec_from_kern(ibv_sa_path_rec* to, ib_user_path_rec* from) { copy_path(to, from); }
void ibv_copy_path_rec_to_kern(ib_user_path_rec* to, ibv_sa_path_rec* from) { copy_path(to, from); }

void ibv_copy_ah_attr_from_kern(ibv_ah_attr* to, ib_uverbs_ah_attr* from) {
  std::memcpy(&to->grh.dgid, from->grh.dgid, sizeof(ibv_gid));
  CQPOLL_COPY(grh.flow_label);
  CQPOLL_COPY(grh.sgid_index);
  CQPOLL_COPY(grh.hop_limit);
  CQPOLL_COPY(grh.traffic_class);
  CQPOLL_COPY(dlid);
  CQPOLL_COPY(sl);
  CQPOLL_COPY(src_path_bits);
  CQPOLL_COPY(static_rate);
  CQPOLL_COPY(is_global);
  CQPOLL_COPY(port_num);
}

void ibv_copy_qp_attr_from_kern(ibv_qp_attr* to, ib_uverbs_qp_attr* from) {
  ibv_copy_ah_attr_from_kern(&to->ah_attr, &from->ah_attr);
  ibv_copy_ah_attr_from_kern(&to->alt_ah_attr, &from->alt_ah_attr);
  to->cap = {from->max_send_wr, from->max_recv_wr, from->max_send_sge, from->max_recv_sge, from->max_inline_data};
  CQPOLL_COPY(cur_qp_state);
  CQPOLL_COPY(path_mtu);
  CQPOLL_COPY(path_mig_state);
  CQPOLL_COPY(qkey);
  CQPOLL_COPY(rq_psn);
  CQPOLL_COPY(sq_psn);
  CQPOLL_COPY(dest_qp_num);
  CQPOLL_COPY(qp_access_flags);
  CQPOLL_COPY(pkey_index);
  CQPOLL_COPY(alt_pkey_index);
  CQPOLL_COPY(en_sqd_async_notify);
  CQPOLL_COPY(sq_draining);
  CQPOLL_COPY(max_rd_atomic);
  CQPOLL_COPY(max_dest_rd_atomic);
  CQPOLL_COPY(min_rnr_timer);
  CQPOLL_COPY(port_num);
  CQPOLL_COPY(timeout);
  CQPOLL_COPY(retry_cnt);
  CQPOLL_COPY(rnr_retry);
  CQPOLL_COPY(alt_port_num);
  CQPOLL_COPY(alt_timeout);
}

}  // extern "C"
