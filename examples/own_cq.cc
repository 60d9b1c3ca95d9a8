// The runtime alone, draining a completion queue that the program made itself.
// Run it with: cqpoll mock -- example_own_cq
#include <cqpoll/poller_group.h>
#include <cqpoll/verbs_source.h>

#include <future>
#include <iostream>

namespace {

template <class Object>
auto owned(Object* object, int (*destroy)(Object*)) {
  if (object == nullptr) throw std::system_error(errno, std::generic_category(), "verbs");
  return std::unique_ptr<Object, int (*)(Object*)>(object, destroy);
}

auto open_first_device() {
  const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> list(ibv_get_device_list(nullptr), ibv_free_device_list);
  if (!list || *list == nullptr) throw std::runtime_error("no RDMA device; try `cqpoll mock -- example_own_cq`");
  return owned(ibv_open_device(*list), ibv_close_device);
}

// The shortest way to a completion without a peer: a receive that the error state flushes.
void cause_completion(ibv_qp* qp, std::uint64_t id) {
  ibv_qp_attr init{.qp_state = IBV_QPS_INIT, .port_num = 1};
  ibv_qp_attr error{.qp_state = IBV_QPS_ERR};
  ibv_recv_wr receive{.wr_id = id};
  ibv_recv_wr* refused = nullptr;
  if (ibv_modify_qp(qp, &init, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) != 0 ||
      ibv_post_recv(qp, &receive, &refused) != 0 || ibv_modify_qp(qp, &error, IBV_QP_STATE) != 0) {
    throw std::runtime_error("the device refused a call");
  }
}

}  // namespace

int main() try {
  const auto context = open_first_device();
  const auto pd = owned(ibv_alloc_pd(context.get()), ibv_dealloc_pd);
  const auto channel = owned(ibv_create_comp_channel(context.get()), ibv_destroy_comp_channel);
  const auto cq = owned(ibv_create_cq(context.get(), 16, nullptr, channel.get(), 0), ibv_destroy_cq);
  ibv_qp_init_attr wanted{.send_cq = cq.get(), .recv_cq = cq.get(), .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
  const auto qp = owned(ibv_create_qp(pd.get(), &wanted), ibv_destroy_qp);
  std::promise<std::uint64_t> completed;

  cqpoll::PollerGroup group;  // one pinned thread, which spins for a while and then sleeps
  const cqpoll::Registration registration =
      group.pollers()[0].add(cqpoll::make_verbs_source(cq.get(), [&](std::span<const ibv_wc> completions) {
        for (const ibv_wc& completion : completions) completed.set_value(completion.wr_id);
      }));

  cause_completion(qp.get(), 42);
  const std::uint64_t id = completed.get_future().get();
  std::cout << "the poller drained work request " << id << '\n';
  return id == 42 ? 0 : 1;  // the registration goes first, and waits until the poller has let go of the queue
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
