#pragma once

#include <infiniband/verbs.h>

#include <memory>
#include <stdexcept>

// A queue pair that is connected to itself, on the first device.
class Loopback {
 public:
  Loopback() {
    ibv_qp_attr path{.path_mtu = IBV_MTU_1024,
                     .dest_qp_num = qp_->qp_num,
                     .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
                     .ah_attr = {.grh = {.sgid_index = 1, .hop_limit = 1}, .is_global = 1, .port_num = 1},
                     .port_num = 1};
    check(ibv_query_gid(context_.get(), 1, 1, &path.ah_attr.grh.dgid) == 0);
    enter(IBV_QPS_INIT, path, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    enter(IBV_QPS_RTR, path,
          IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
              IBV_QP_MIN_RNR_TIMER);
    enter(IBV_QPS_RTS, path,
          IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC);
  }

  ibv_cq* cq() const { return cq_.get(); }

  void post_write() const {
    ibv_send_wr request{.opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED};
    ibv_send_wr* refused = nullptr;
    check(ibv_post_send(qp_.get(), &request, &refused) == 0);
  }

 private:
  template <class Object>
  using Owned = std::unique_ptr<Object, int (*)(Object*)>;

  static void check(bool worked) {
    if (!worked) throw std::runtime_error("a verbs call failed; is there a device?");
  }
  template <class Object>
  static Owned<Object> own(Object* object, int (*destroy)(Object*)) {
    check(object != nullptr);
    return {object, destroy};
  }
  static ibv_context* open_first_device() {
    const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> list(ibv_get_device_list(nullptr), ibv_free_device_list);
    return list && *list != nullptr ? ibv_open_device(*list) : nullptr;
  }
  void enter(ibv_qp_state state, ibv_qp_attr attributes, int mask) {
    attributes.qp_state = state;
    check(ibv_modify_qp(qp_.get(), &attributes, IBV_QP_STATE | mask) == 0);
  }

  Owned<ibv_context> context_ = own(open_first_device(), ibv_close_device);
  Owned<ibv_pd> pd_ = own(ibv_alloc_pd(context_.get()), ibv_dealloc_pd);
  Owned<ibv_comp_channel> channel_ = own(ibv_create_comp_channel(context_.get()), ibv_destroy_comp_channel);
  Owned<ibv_cq> cq_ = own(ibv_create_cq(context_.get(), 4, nullptr, channel_.get(), 0), ibv_destroy_cq);
  ibv_qp_init_attr wanted_{.send_cq = cq(), .recv_cq = cq(), .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
  Owned<ibv_qp> qp_ = own(ibv_create_qp(pd_.get(), &wanted_), ibv_destroy_qp);
};
